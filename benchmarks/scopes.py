"""Scopes, resolution and import, against the floor and against PyTorch and JAX.

Targets, in times the floor, as a limit and an aim: a CPU scope 1.65 and 1.4, and ahead of JAX's;
`get_device()` 1.8 and 1.3; `get_device_from_array` 3.4 and 2.2; the import, in times NumPy's, 0.25
and 0.1. A CPU scope misses, because it has the same frame and table of entries as a GPU's.
"""

import subprocess
import sys
from contextvars import ContextVar

import numpy

import devicestack as ds
import support

from .harness import optional, race, report, statement

variable = ContextVar("floor", default=None)


class Floor:
    """The least that a scope in a `ContextVar` can do."""

    __slots__ = ("token", "value")

    def __init__(self, value):
        self.value = value

    def __enter__(self):
        self.token = variable.set(self.value)
        return self.value

    def __exit__(self, kind, error, traceback):
        variable.reset(self.token)


def floor_scope(value):
    return Floor(value)


def floor_get():
    return variable.get()


def import_time(module):
    script = (
        f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    )
    command = [sys.executable, "-c", script]
    variables = support.environment(PYTHONDONTWRITEBYTECODE=None)
    return lambda: float(subprocess.check_output(command, env=variables))


def runtime_calls():
    if (reason := support.why_no_simulator()) is not None:
        print(f"\nRuntime calls were not counted: {reason}")
        return
    machine = support.simulate()
    import cupy

    def count(scope, gpu, bound):
        if bound:
            cupy.cuda.runtime.setDevice(0)
        before = machine.calls.total()
        with scope(gpu):
            pass
        return machine.calls.total() - before

    print("\nRuntime calls for one GPU scope, on simulated GPUs (devicestack, cupy.cuda.Device)")
    for bound in (True, False):
        for gpu in (0, 1):
            counts = [
                support.in_thread(count, s, gpu, bound) for s in (ds.device, cupy.cuda.Device)
            ]
            print(f"  GPU {gpu}, from {'GPU 0' if bound else 'a fresh thread':16}{counts}")


def main():
    torch, jax = optional("torch"), optional("jax")
    names = {
        **globals(),
        **{name: getattr(ds, name) for name in ("device", "get_device", "get_device_from_array")},
        "torch": torch,
        "jax": jax,
        "host": numpy.zeros(1),
        "cpu": ds.cpu(),
        "jax_cpu": jax and jax.devices("cpu")[0],
    }

    def run(title, codes, inside=None):
        contestants = {
            k: statement(code, names, 20_000, inside) for k, code in codes.items() if code
        }
        report(title, race(contestants, 61))

    run(
        "Enter and leave a CPU scope",
        {
            "floor": "with floor_scope('cpu'): pass",
            "with device('cpu')": "with device('cpu'): pass",
            "with dev": "with cpu: pass",
            "jax.default_device": jax and "with jax.default_device(jax_cpu): pass",
            "torch.device": torch and "with torch.device('cpu'): pass",
        },
    )
    run(
        "Ask for the device inside a scope",
        {
            "floor": "floor_get()",
            "get_device()": "get_device()",
            "get_device_from_array(host)": "get_device_from_array(host)",
            "jax.config.jax_default_device": jax and "jax.config.jax_default_device",
        },
        inside=lambda: ds.device("cpu"),
    )
    modules = ["numpy", "devicestack", *(["jax"] if jax else [])]
    report("Import", race({name: import_time(name) for name in modules}, 11), "ms")
    runtime_calls()


if __name__ == "__main__":
    main()
