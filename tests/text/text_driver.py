"""Calls the C++ text library through driver.cc."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("QUIRE_BIN_DIR", ROOT / "build" / "bin")).resolve().parent / "test-bin" / "text_driver"
TINY = ROOT / "tests" / "data" / "tiny" / "target"


class Refused(Exception):
    """The library returned an error status."""


class Driver:
    def __init__(self):
        self._process = subprocess.Popen([PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()
        assert self._process.returncode == 0

    def __call__(self, op, **request):
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps({"op": op, **request}).encode() + b"\n")
        self._process.stdin.flush()
        reply = json.loads(self._process.stdout.readline())
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["result"]
