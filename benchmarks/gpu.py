"""On a real GPU: scopes, task steps and transfers.

A transfer should reach 95% of plain CuPy's speed.
"""

import asyncio
import contextlib
import sys

import numpy

import devicestack as ds
import support

from .harness import call, optional, race, report, size, statement
from .loops import steps


def start_on_gpu_0():
    """CuPy, and how many GPUs are simulated, if this is a rehearsal."""
    rehearsal = support.rehearse()
    ds.set_default_device(0)
    import cupy

    print(f"{ds.device_info(0)}, CuPy {cupy.__version__}")
    return cupy, rehearsal


def synchronized(function):
    return call(lambda: (function(), ds.gpu(0).synchronize()))


def scopes(cupy, torch):
    names = {"device": ds.device, "Device": cupy.cuda.Device, "torch": torch}
    codes = {"cupy.cuda.Device": "with Device(0): pass", "device(0)": "with device(0): pass"}
    if torch:
        codes["torch.cuda.device"] = "with torch.cuda.device(0): pass"
    else:
        codes['device(0, stream="new")'] = 'with device(0, stream="new"): pass'
    contestants = {name: statement(code, names, 20_000) for name, code in codes.items()}
    report("Enter and leave a GPU scope", race(contestants, 31))


def task_steps():
    kinds = {"unhooked": contextlib.nullcontext, "in a GPU scope": lambda number: ds.device(0)}
    for module in filter(None, (asyncio, optional("uvloop"))):
        contestants = {name: steps(module.new_event_loop, kinds[name], 100) for name in kinds}
        report(f"sleep(0) under {module.__name__}, 100 tasks", race(contestants, 21))


def transfers(cupy):
    host = numpy.ones(size(64 << 20, 64), "u1")
    array = cupy.asarray(host)
    for title, theirs, ours in (
        ("to_gpu", lambda: cupy.asarray(host), lambda: ds.to_gpu(host)),
        ("to_cpu", array.get, lambda: ds.to_cpu(array)),
    ):
        times = race({"CuPy": synchronized(theirs), title: synchronized(ours)}, 31)
        report(f"{title} of {host.nbytes >> 20} MB", times, "ms", speed=True)


def main(section):
    """`python -m benchmarks.hardware` runs each section in a process of its own."""
    cupy, rehearsal = start_on_gpu_0()
    if section == "scopes":
        scopes(cupy, None)
        ds.set_default_device(None)  # or the unhooked loop would have a GPU too
        task_steps()
    elif section == "transfers":
        transfers(cupy)
    elif not rehearsal and (torch := optional("torch")) and torch.cuda.is_available():
        scopes(cupy, torch)
    else:
        print("Not run: it needs PyTorch with CUDA.")


if __name__ == "__main__":
    main(sys.argv[1])
