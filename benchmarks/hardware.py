"""`python -m benchmarks.hardware`: everything that needs a real GPU, and one report of it.

It runs from a checkout that is not installed, and ends within ten minutes. Name some parts to give
that time to them alone. It needs CuPy, pytest, pytest-timeout, pytest-xdist and hypothesis. Each
step is a process of its own, so a crash loses no other.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import support
from support.waits import WAITS

from . import ROOT
from .harness import optional

SECONDS = 570
PYTEST = ["-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", "--timeout=120"]
ALL_TESTS = [*PYTEST, "--tb=short", "-rfEs", "-n", str(min(os.cpu_count() or 1, 6))]
# These folders have the tests of scopes, threads, tasks, leases and moves.
WITHOUT_CUPY = "core threads leases multi_gpu array_libraries cli torch_loader".split()
MACHINE = """
import sys, support
from devicestack._cli.main import main
is_compiled = not support.rehearse() or support.can_simulate_torch()
import devicestack as ds
status = main([] if is_compiled else ["--no-kernels"])
if ds.num_gpus() == 1:
    print("With one GPU, placement cannot go wrong: this run checks streams, copies and contexts.")
sys.exit(status if ds.is_available() else 3)
"""


class Step(NamedTuple):
    title: str
    arguments: list[str]
    variables: dict[str, object] | None = None
    passing_status: int = 0


def tests():
    yield Step("Tests", ALL_TESTS)
    if (torch := optional("torch")) and torch.version.cuda:
        arguments = [*ALL_TESTS, *(f"tests/{folder}" for folder in WITHOUT_CUPY)]
        yield Step("Tests, with PyTorch and no CuPy", arguments, {"TESTS_WITHOUT_CUPY": 1})


def benchmarks():
    for name in ("imagenet", "throughput", "overlap"):
        yield Step(f"Benchmark: loader, {name}", ["-m", "benchmarks.gpu_loader", name])
    for name in ("scopes", "transfers", "pytorch"):
        yield Step(f"Benchmark: {name}", ["-m", "benchmarks.gpu", name])
    yield Step("Benchmark: serving", ["-m", "benchmarks.gpu_serving"])
    yield Step("Benchmark: arrays", ["-m", "benchmarks.gpu_arrays"])


def waits():
    for name, (*_, tests) in WAITS.items():
        arguments = [*PYTEST, "-x", "--tb=no", "-rf", f"tests/{tests}"]
        yield Step(f"Without {name}, a test must fail", arguments, {"TESTS_REMOVE": name}, 1)


# Each part's steps, and the most seconds for one of them when other parts need time too.
PARTS = {"tests": (tests, 240), "benchmarks": (benchmarks, 90), "waits": (waits, 60)}


def run(arguments, variables, seconds):
    """The exit status, or None if the time ran out, and the output."""
    environment = support.environment(PYTHONUNBUFFERED=1, **variables)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()
        output.seek(0)
        return status, output.read().replace(str(ROOT), ".").strip()[-12_000:]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"), metavar="FILE")
    parser.add_argument("--rehearse", type=int, metavar="N", help="use N simulated GPUs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part {unknown}: choose from {', '.join(PARTS)}")
    steps = [(Step("Machine", ["-c", MACHINE]), 90)]
    for make, most in map(PARTS.get, options.parts or PARTS):
        steps += [(step, SECONDS if len(options.parts) == 1 else most) for step in make()]
    head = "# devicestack on real GPUs\n"
    shared = {}
    if options.rehearse:
        head = "# A rehearsal on SIMULATED GPUs\n\nNo figure below means anything.\n"
        shared = {"TESTS_REHEARSE": options.rehearse, "BENCHMARK_QUICK": 1}
    deadline, verdicts, sections = time.monotonic() + SECONDS, [], []
    for (title, arguments, variables, expected), most in steps:
        began = time.monotonic()
        status, output = None, ""
        if began < deadline:
            status, output = run(arguments, shared | (variables or {}), min(most, deadline - began))
        verdict = "ok" if status == expected else "FAILED"
        if status == 0 and re.search(r"^\d+ skipped", output, re.M):  # pytest skipped every test
            verdict = "not run"
        detail = "out of time: run its part alone" if status is None else f"exit {status}"
        verdicts.append(f"- {verdict}: {title} ({detail}, {time.monotonic() - began:.0f} s)")
        sections.append(f"\n## {title}\n\n```text\n{output}\n```\n")
        print(verdicts[-1], flush=True)
        options.report.write_text("\n".join([head, *verdicts, *sections]))
        if title == "Machine" and status == 3:
            sys.exit(f"{output}\n\nThis needs a GPU. The report is in {options.report}.")
    print(f"The report is in {options.report}.")
    sys.exit(any(line.startswith("- FAILED") for line in verdicts))


if __name__ == "__main__":
    main()
