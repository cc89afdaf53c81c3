"""The command line: describe the machine, then check placement on each of its devices."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

from .. import __version__
from .._backends.cuda.diagnosis import INSTALL
from .._errors import DeviceError
from ..testing import virtual_gpus
from . import machine, selfcheck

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
            report = machine.describe()
            report.update(selfcheck.run(kernels=not options.no_kernels))
    except DeviceError as error:
        print(f"devicestack: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        return 2
    print(json.dumps(report, indent=2) if options.json else _as_text(report))
    return 0 if report["ok"] else 1


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) <= _MAX_VIRTUAL):
        raise argparse.ArgumentTypeError(f"needs a number from 0 to {_MAX_VIRTUAL}, not {text!r}")
    return int(text)


def _as_text(report: dict[str, Any]) -> str:
    def label(name: str) -> str:
        return f"{name} (virtual)" if report["virtual"] and name.startswith("cuda") else name

    versions = ", ".join(
        f"{name} {found or 'not found'}" for name, found in report["versions"].items()
    )
    visible, launcher = report["cuda_visible_devices"], report["launcher"]
    lines = [
        versions,
        f"CUDA_VISIBLE_DEVICES: {'not set' if visible is None else repr(visible)}",
        f"Launcher: {'none' if launcher is None else _launcher(launcher)}",
        f"Default device: {label(report['default'])}",
        "",
        "Devices",
    ]
    for each in report["devices"]:
        facts = [each["name"]]
        if each["total_memory"]:
            facts.append(f"{each['total_memory'] / 2**30:.1f} GiB")
            if each["device"] != "cpu":
                free = each["free_memory"]
                facts.append(
                    "free memory unknown" if free is None else f"{free / 2**30:.1f} GiB free"
                )
        if any(each["compute_capability"] or ()):
            facts.append("compute capability {}.{}".format(*each["compute_capability"]))
        if owners := each["claimed_by"]:
            noun = "process" if len(owners) == 1 else "processes"
            facts.append(f"claimed by {noun} {' '.join(map(str, owners))}")
        lines.append(f"  {label(each['device']):18}{', '.join(facts)}")
    if report["no_gpu_reason"]:
        lines += [
            "",
            f"No GPU. {report['no_gpu_reason']}",
            "To try it without one, add --virtual 4.",
        ]

    lines += ["", f"{'Where':28}{'Asked for':18}Landed on"]
    for check in report["checks"]:
        wrong = "" if check["ok"] else f"WRONG (get_device() said {check['reported']})"
        row = f"{check['where']:28}{label(check['asked']):18}{label(check['landed']):18}{wrong}"
        lines.append(row.rstrip())
    for each in report["kernels"]:
        outcome = "ran" if each["ok"] else f"FAILED ({each['error']})"
        lines.append(f"{'a kernel':28}{each['device']:18}{outcome}")
    if not all(each["ok"] for each in report["kernels"]):
        lines += ["", f"CuPy cannot run kernels here. {INSTALL}"]
    lines += ["", *(f"Not checked: {gap}" for gap in report["not_checked"])]
    wrong_count = sum(not check["ok"] for check in (*report["checks"], *report["kernels"]))
    total = len(report["checks"]) + len(report["kernels"])
    lines.append(
        f"FAILED: {wrong_count} of {total} checks."
        if wrong_count
        else f"All {total} checks passed."
    )
    return "\n".join(lines)


def _launcher(found: dict[str, Any]) -> str:
    local = found["local_rank"]
    parts = [found["name"], "no local rank" if local is None else f"local rank {local}"]
    if found["size"] is not None:
        parts.append(f"rank {found['rank']} of {found['size']}")
    return ", ".join(parts)
