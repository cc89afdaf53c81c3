"""Benchmarks and soaks. They measure the checkout, installed or not. See docs/benchmarks.md."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]
