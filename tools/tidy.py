"""Runs clang-tidy on C++ and CUDA sources, skipping those that passed before with the same inputs."""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quire" / "clang-tidy"
INCLUDE = re.compile(rb'^\s*(?:#\s*include|import)\s+"([^"]+)"', re.MULTILINE)


@functools.cache
def direct_includes(path: Path) -> list[Path]:
    """The project's files that `path` includes. A generated header is represented by its .proto."""
    found = []
    for match in INCLUDE.findall(path.read_bytes()):
        name = re.sub(r"(\.grpc)?\.pb\.h$", ".proto", match.decode())
        found += [file for file in (ROOT / name, ROOT / "proto" / name, path.parent / name) if file.is_file()]
    return found


def inputs(source: Path) -> list[Path]:
    seen, pending = {source}, [source]
    while pending:
        new = set(direct_includes(pending.pop())) - seen
        seen |= new
        pending += new
    return sorted(seen)


def clang_flags(source: Path, command: str) -> list[str]:
    """Keeps the definitions and include paths of a g++ or nvcc command."""
    flags = ["-std=c++20", "-w"]
    words = iter(shlex.split(command))
    for word in words:
        if word.startswith("-isystem"):
            flags += ["-isystem", word.removeprefix("-isystem").removeprefix("=") or next(words)]
        elif word.startswith(("-D", "-I", "-m")):
            flags.append(word)
    if source.suffix == ".cu":
        toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
        flags += ["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_80", f"--cuda-path={toolkit}"]
        flags += ["-isystem", f"{toolkit}/include/cccl"]
    return flags


def marker(source: Path, flags: list[str], version: bytes) -> Path:
    """The file that records a pass. Its name does not depend on where the checkout or the build folder is."""
    digest = hashlib.sha256(version)
    digest.update(" ".join(sorted({flag for flag in flags if flag.startswith("-D") and "/" not in flag})).encode())
    for path in [ROOT / ".clang-tidy", *inputs(source)]:
        digest.update(bytes(path.relative_to(ROOT)) + hashlib.sha256(path.read_bytes()).digest())
    return PASSED / digest.hexdigest()


def check(program: str, sources: list[Path], build: Path, jobs: int) -> bool:
    database = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    version = subprocess.check_output([program, "--version"]).splitlines()[0]
    PASSED.mkdir(parents=True, exist_ok=True)

    def check_one(source: Path) -> bool:
        if source not in commands:
            print(f"clang-tidy: skipped {source.relative_to(ROOT)}, which {build.name} does not compile", flush=True)
            return True
        flags = clang_flags(source, commands[source])
        passed = marker(source, flags, version)
        if passed.exists():
            return True
        result = subprocess.run([program, "--quiet", source, "--", *flags], cwd=build, capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
            return False
        passed.touch()
        return True

    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(check_one, sources))
    return all(results)
