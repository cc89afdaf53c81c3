"""Time contestants in turn, and print ratios."""

import contextvars
import importlib
import importlib.util
import os
import statistics
import sys
import time
import timeit

import devicestack
import support

from . import nullcuda

QUICK = bool(os.environ.get("BENCHMARK_QUICK"))


def size(full, quick=10):
    return quick if QUICK else full


def optional(name):
    """The module, or None if it is not installed."""
    found = importlib.util.find_spec(name.partition(".")[0])
    return importlib.import_module(name) if found else None


def free_runtime():
    """Gives CuPy, over four GPUs whose runtime costs nothing. Exits quietly where it can't."""
    if (reason := support.why_no_simulator()) is not None:
        print(f"\nGPU scopes were not timed: {reason}")
        sys.exit()
    support.gpus.without_nvml()
    nullcuda.install(4)
    cupy = importlib.import_module("cupy")
    cupy.cuda.runtime.setDevice(0)
    return cupy


def with_release():
    """The package of any release whose `src` BENCHMARK_RELEASE names, and then this tree's."""
    if not (folder := os.environ.get("BENCHMARK_RELEASE")):
        return {"this tree": devicestack}
    file = os.path.join(folder, "devicestack", "__init__.py")
    spec = importlib.util.spec_from_file_location("released_devicestack", file)
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return {f"release {package.__version__}": package, "this tree": devicestack}


def statement(code, names, number, inside=None):
    """A contestant that gives the seconds for one run of `code`, in a fresh `Context`."""
    timer, number = timeit.Timer(code, globals=names), size(number)

    def measure():
        if inside is None:
            return timer.timeit(number) / number
        with inside():
            return timer.timeit(number) / number

    return lambda: contextvars.Context().run(measure)


def call(function):
    """A contestant that gives the seconds for one call."""

    def measure():
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    return measure


def race(contestants, rounds):
    """Each contestant's times. They take turns, in rotating order, after one warm-up."""
    names = list(contestants)
    times = {name: [] for name in names}
    for number in range(1 + size(rounds, 2)):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(contestants[name]())
    return {name: found[1:] for name, found in times.items()}


def report(title, times, unit="ns", speed=False):
    """Prints the median and quartiles of each round's ratio to the first contestant."""
    scale = {"ns": 1e9, "us": 1e6, "ms": 1e3}[unit]
    print(f"\n{title} ({'speed: higher' if speed else 'time: lower'} is better)")
    base = next(iter(times.values()))
    for name, found in times.items():
        ratios = [b / t if speed else t / b for t, b in zip(found, base, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        median = statistics.median(found) * scale
        print(
            f"  {name:40}{median:10.1f} {unit}{middle:8.2f}x  ({low:.2f} to {high:.2f})", flush=True
        )
