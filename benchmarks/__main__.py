"""`python -m benchmarks [name ...]`. Each runs in a process of its own."""

import argparse
import os
import platform
import subprocess
import sys

from . import ROOT

DEFAULT = [
    "scopes",
    "gpu_scopes",
    "torch_scopes",
    "loops",
    "streams",
    "arrays",
    "steering",
    "loader",
    "torch_loader",
    "correctness",
]
NAMES = [*DEFAULT, "release", "soak"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="name", help=f"any of {NAMES}; default {DEFAULT}")
parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"no benchmark {unknown}: choose from {NAMES}")

gil = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else " free-threaded"
print(f"Python {platform.python_version()}{gil}, {platform.machine()}, {os.cpu_count()} cores")
if options.quick:
    print("--quick: these figures mean nothing")
sys.stdout.flush()
variables = {**os.environ, "BENCHMARK_QUICK": "1" * options.quick, "OPENBLAS_NUM_THREADS": "1"}
statuses = [
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], cwd=ROOT, env=variables).returncode
    for name in options.names or DEFAULT
]
sys.exit(any(statuses))
