"""The command line: describe the machine, then check placement on each of its devices."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence

from .. import __version__, _backends
from .._errors import DeviceError
from ..testing import virtual_gpus
from . import machine, selfcheck
from .libraries import CuPy, Jax, PyTorch
from .text import as_text

_MAX_VIRTUAL = 64


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m devicestack",
        description="List the devices, and check that arrays land where scopes ask for them.",
        epilog="Exits 1 if a check fails, and 2 for a bad argument or setting.",
    )
    parser.add_argument("--virtual", type=_count, metavar="N", help="use N virtual GPUs")
    parser.add_argument("--no-kernels", action="store_true", help="try no kernel on real GPUs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--version", action="version", version=f"devicestack {__version__}")
    options = parser.parse_args(arguments)

    try:
        with contextlib.ExitStack() as stack:
            if options.virtual is not None:
                stack.enter_context(virtual_gpus(options.virtual))
            libraries = [] if _backends.active.virtual else [CuPy(), PyTorch(), Jax()]
            report = machine.describe(libraries)
            report.update(selfcheck.run(libraries, kernels=not options.no_kernels))
    except DeviceError as error:
        print(f"devicestack: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        return 2
    print(json.dumps(report, indent=2) if options.json else as_text(report))
    return 0 if report["ok"] else 1


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= _MAX_VIRTUAL):
        raise argparse.ArgumentTypeError(f"needs a number from 0 to {_MAX_VIRTUAL}, not {text!r}")
    return int(text)
