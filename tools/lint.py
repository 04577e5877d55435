"""Runs every checker on the given files and folders, or on the whole repository. `./dev lint` calls this."""

import os
import subprocess
import sys
from pathlib import Path

from tools import tidy

LLVM_VERSION = os.environ.get("QUIRE_LLVM_VERSION", "22")


def list_files(paths: list[str]) -> list[Path]:
    for path in paths:
        if not Path(path).exists():
            sys.exit(f"lint: {path} does not exist")
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard", "--", *paths], text=True)
    return [Path(name) for name in listing.split("\0") if Path(name).is_file()]


def is_shell_script(path: Path) -> bool:
    with path.open("rb") as file:
        first_line = file.readline(80)
    return path.suffix == ".sh" or (first_line.startswith(b"#!") and first_line.rstrip().endswith(b"sh"))


def main(paths: list[str]) -> None:
    files = list_files(paths)
    cpp = [file for file in files if file.suffix in (".h", ".cc", ".cuh", ".cu")]
    python = [file for file in files if file.suffix == ".py"]
    module = [sys.executable, "-m"]
    checks = {
        "clang-format": ([f"clang-format-{LLVM_VERSION}", "--dry-run", "--Werror"], cpp),
        "shellcheck": (["shellcheck", "--external-sources"], [file for file in files if is_shell_script(file)]),
        "ruff format": ([*module, "ruff", "format", "--quiet", "--diff"], python),
        "ruff check": ([*module, "ruff", "check", "--quiet"], python),
        "mypy": ([*module, "mypy", "--no-error-summary"], python),
    }
    failed = [name for name, (command, own) in checks.items() if own and subprocess.call([*command, *own]) != 0]

    sources = [file.resolve() for file in cpp if file.suffix in (".cc", ".cu")]
    build = Path(os.environ.get("QUIRE_BUILD_DIR", "build")).resolve()
    jobs = int(os.environ.get("QUIRE_JOBS") or len(os.sched_getaffinity(0)))
    if sources and not tidy.check(f"clang-tidy-{LLVM_VERSION}", sources, build, jobs):
        failed.append("clang-tidy")
    if failed:
        sys.exit(f"lint: failed: {', '.join(failed)}")
    print(f"lint: {len(files)} files are clean")


if __name__ == "__main__":
    main(sys.argv[1:])
