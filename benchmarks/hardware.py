"""`python -m benchmarks.hardware`: everything that needs a real GPU, and one report of it.

It runs from a checkout that is not installed, and ends within ten minutes. It needs CuPy,
pytest, pytest-timeout and hypothesis. Each step is a process of its own, so a crash loses no other.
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

import support
from support.waits import WAITS

from . import ROOT

SECONDS = 570
PYTEST = ["-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", "--timeout=60"]
CRASHED = "tests/core/loops/test_random_programs.py"
MACHINE = """
import sys, support
from devicestack._cli.main import main
if rehearsal := support.rehearsed_gpus():
    support.simulate(rehearsal)
import devicestack as ds
status = main(["--no-kernels"] if rehearsal else [])
if ds.num_gpus() == 1:
    print("With one GPU, placement cannot go wrong: this run checks streams, copies and contexts.")
sys.exit(status if ds.is_available() else 3)
"""


def steps():
    """Title, arguments, variables, most seconds, and the exit status that passes."""
    yield "Machine", ["-c", MACHINE], {}, 60, 0
    # These once crashed the process on an H100, and nobody knows why.
    yield "Random programs", ["-X", "faulthandler", *PYTEST, "--tb=short", CRASHED], {}, 60, 0
    yield "Tests", [*PYTEST, "--tb=short", "-rfEs", "--ignore", CRASHED], {}, 240, 0
    yield "Benchmark: serving", ["-m", "benchmarks.gpu_serving"], {}, 60, 0
    yield "Benchmark: arrays", ["-m", "benchmarks.gpu_arrays"], {}, 60, 0
    for name in ("imagenet", "throughput", "overlap"):
        yield f"Benchmark: loader, {name}", ["-m", "benchmarks.gpu_loader", name], {}, 60, 0
    for name in ("scopes", "transfers", "pytorch"):
        yield f"Benchmark: {name}", ["-m", "benchmarks.gpu", name], {}, 60, 0
    for name, (*_, tests) in WAITS.items():
        arguments = [*PYTEST, "-x", "--tb=no", "-rf", f"tests/{tests}"]
        yield f"Without {name}, a test must fail", arguments, {"TESTS_REMOVE": name}, 30, 1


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
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"), metavar="FILE")
    parser.add_argument("--rehearse", type=int, metavar="N", help="use N simulated GPUs")
    options = parser.parse_args()
    head = "# devicestack on real GPUs\n"
    shared = {}
    if options.rehearse:
        head = "# A rehearsal on SIMULATED GPUs\n\nNo figure below means anything.\n"
        shared = {"TESTS_REHEARSE": options.rehearse, "BENCHMARK_QUICK": 1}
    deadline, verdicts, sections = time.monotonic() + SECONDS, [], []
    for title, arguments, variables, most, expected in steps():
        began = time.monotonic()
        status, output = None, ""
        if began < deadline:
            status, output = run(arguments, shared | variables, min(most, deadline - began))
        verdict = "ok" if status == expected else "FAILED"
        if status == 0 and re.search(r"^\d+ skipped", output, re.M):  # pytest skipped every test
            verdict = "not run"
        detail = "out of time" if status is None else f"exit {status}"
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
