"""The command line's report as text. It shows a check in full only if that check has failed."""

from __future__ import annotations

from collections import Counter
from typing import Any

from .libraries import CuPy, Jax, PyTorch

Report = dict[str, Any]


def as_text(report: Report) -> str:
    versions = [f"{name} {found or 'not found'}" for name, found in report["versions"].items()]
    visible, launcher = report["cuda_visible_devices"], report["launcher"]
    lines = [
        ", ".join(versions),
        f"CUDA_VISIBLE_DEVICES: {'not set' if visible is None else repr(visible)}",
        f"Launcher: {'none' if launcher is None else _launcher(launcher)}",
        f"Default device: {_label(report, report['default'])}",
        "",
        "Devices",
        *(f"  {_label(report, each['device']):18}{_facts(each)}" for each in report["devices"]),
    ]
    if report["no_gpu_reason"]:
        lines += ["", f"No GPU. {report['no_gpu_reason']}"]
        lines.append("To try it without one, add --virtual 4.")
    lines += ["", "Checks", *_summary(report), *_failures(report), ""]
    lines += [f"Not checked: {gap}" for gap in report["not_checked"]]
    results = [each["ok"] for each in (*report["checks"], *report["kernels"])]
    if all(results):
        return "\n".join([*lines, f"All {len(results)} checks passed."])
    return "\n".join([*lines, f"FAILED: {results.count(False)} of {len(results)} checks."])


def _label(report: Report, name: str) -> str:
    return f"{name} (virtual)" if report["virtual"] and name.startswith("cuda") else name


def _facts(device: Report) -> str:
    facts = [device["name"]]
    if device["total_memory"]:
        facts.append(f"{device['total_memory'] / 2**30:.1f} GiB")
        if device["device"] != "cpu":
            free = device["free_memory"]
            facts.append("free memory unknown" if free is None else f"{free / 2**30:.1f} GiB free")
    if any(device["compute_capability"] or ()):
        facts.append("compute capability {}.{}".format(*device["compute_capability"]))
    if owners := device["claimed_by"]:
        noun = "process" if len(owners) == 1 else "processes"
        facts.append(f"claimed by {noun} {' '.join(map(str, owners))}")
    if device["usable_by"]:
        facts.append(f"for {' and '.join(device['usable_by'])}")
    return ", ".join(facts)


def _summary(report: Report) -> list[str]:
    """One line for each library."""
    outcomes: dict[str, list[str]] = {}
    for key, what in (("checks", "scopes in threads and tasks"), ("kernels", "kernels")):
        passed = Counter(each["library"] for each in report[key] if each["ok"])
        for name, total in Counter(each["library"] for each in report[key]).items():
            outcomes.setdefault(name, []).append(f"{what}: {passed[name]} of {total} right")
    outcomes |= {name: [f"no GPU: {reason}"] for name, reason in report["without_gpu"].items()}
    return [f"  {name:18}{'; '.join(parts)}" for name, parts in outcomes.items()]


def _failures(report: Report) -> list[str]:
    lines = [
        f"WRONG: {each['library']}, {each['where']}: asked for {_label(report, each['asked'])},"
        f" landed on {_label(report, each['landed'])}, and get_device() said {each['reported']}."
        for each in report["checks"]
        if not each["ok"]
    ]
    for library in (CuPy, PyTorch, Jax):
        own = [each for each in report["kernels"] if each["library"] == library.name]
        if failed := [each for each in own if not each["ok"]]:
            lines += [f"FAILED: a kernel on {each['device']} ({each['error']})" for each in failed]
            lines.append(f"{library.name} cannot run kernels here. {library.fix}")
    return ["", *lines] if lines else []


def _launcher(found: Report) -> str:
    local = found["local_rank"]
    parts = [found["name"], "no local rank" if local is None else f"local rank {local}"]
    if found["size"] is not None:
        parts.append(f"rank {found['rank']} of {found['size']}")
    return ", ".join(parts)
