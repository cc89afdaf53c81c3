"""A GPU scope before and after the program starts PyTorch's CUDA, on a free runtime.

It needs PyTorch for CUDA 13 and `cupy-cuda13x`. The start cannot be undone, so each side is timed
against `cupy.cuda.Device`, which the start does not change. The target for the one against the
other, as a limit and an aim, is 2 and 1.3.
"""

import statistics
import sys

import devicestack as ds
import support

from . import nullcuda
from .harness import race, report, statement


def scopes(title, names):
    codes = {"cupy.cuda.Device": "with Device(1): pass", "device(1)": "with device(1): pass"}
    if "torch" in names:
        codes["torch.cuda.device"] = "with torch.cuda.device(1): pass"
    times = race({name: statement(code, names, 10_000) for name, code in codes.items()}, 41)
    report(title, times)
    pairs = zip(times["device(1)"], times["cupy.cuda.Device"], strict=True)
    return statistics.median(ours / theirs for ours, theirs in pairs)


def main():
    if not support.can_simulate_torch():
        print("\nScopes beside PyTorch were not timed: they need its build for CUDA 13.")
        sys.exit()
    nullcuda.load(4)  # first, so that PyTorch links to its calls and not to the simulator's
    support.simulate(4, torch=True)
    nullcuda.install(4)
    import cupy
    import torch

    support.machine.contexts.update(range(4))
    cupy.cuda.runtime.setDevice(0)
    names = {"device": ds.device, "Device": cupy.cuda.Device}
    before = scopes("A GPU scope, before PyTorch's CUDA starts", names)
    torch.cuda.init()
    after = scopes("A GPU scope, once PyTorch's CUDA has started", {**names, "torch": torch})
    print(f"\nOur scope then takes {after / before:.2f} times as long as before.")


if __name__ == "__main__":
    main()
