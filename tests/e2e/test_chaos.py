"""Kills and freezes workers at random under load. QUIRE_CHAOS_FAULTS makes the run longer."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from server import TINY, serve

FAULTS = int(os.environ.get("QUIRE_CHAOS_FAULTS", "6"))
CLIENTS = 4
FLAGS = ["--device", "cpu", "--dtype", "float32", "--max-num-batched-tokens", 32, "--step-timeout", 2, "-tp", 2]


def complete(server, seed):
    prompt = random.Random(seed).choices(range(4000), k=20 + 15 * seed)
    body = {"prompt": prompt, "seed": seed, "n": 1 + seed % 2, "max_tokens": 12, "return_token_ids": True}
    status, reply = server.post("/v1/completions", body)
    assert status == 200, reply
    return [choice["token_ids"] for choice in reply["choices"]]


def inject(server, rng):
    """One fault, and now and then a second during the recovery."""
    for _ in range(rng.choice([1, 1, 2])):
        time.sleep(rng.uniform(0, 0.3))
        with contextlib.suppress(ProcessLookupError):
            pid = rng.choice(server.wait_for(server.worker_pids))
            os.kill(pid, signal.SIGSTOP if rng.random() < 0.2 else signal.SIGKILL)


@pytest.mark.parametrize("flags", [[], ["-dp", 2, "--spec-model", TINY.parent / "drafter"]], ids=["one", "two"])
def test_every_reply_equals_its_fault_free_run(flags):
    with serve(TINY, *FLAGS, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        expected = [complete(server, seed) for seed in range(CLIENTS)]
        done = threading.Event()

        def client(seed):
            while not done.is_set():
                assert complete(server, seed) == expected[seed]

        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        try:
            rng = random.Random(1)
            for _ in range(FAULTS):
                inject(server, rng)
                assert complete(server, 0) == expected[0]
        finally:
            done.set()
        for finished in clients:
            finished.result()
        assert "Restarting it" in server.log
