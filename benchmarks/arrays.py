"""The array layer's own cost, on the CPU.

With BENCHMARK_RELEASE set to the `src` folder of a release, `to_device` races that release's too.

Targets, as a limit and an aim: `xp.zeros(1)` 3 times NumPy's; a cached call 2 and 1 times CuPy's;
`to_device` 1 and 0.7 times release 0.3.0's, and 15 and 10 times as long for a tree ten times the
size. With no scope the first two miss, because they must
look for a worker's default and the process's.
"""

import contextlib
import dataclasses

import numpy

import devicestack as ds

from .harness import free_runtime, race, report, statement, with_release


def creation():
    names = {"numpy": numpy, "xp": ds.xp}
    zeros = {
        "numpy.zeros(1)": statement("numpy.zeros(1)", names, 20_000),
        "xp.zeros(1), no scope": statement("xp.zeros(1)", names, 20_000),
        "xp.zeros(1), CPU scope": statement("xp.zeros(1)", names, 20_000, ds.cpu),
    }
    report("Create an array", race(zeros, 61))


def nested(leaves):
    return [{"x": numpy.zeros(1), "y": (numpy.zeros(1),)} for _ in range(leaves // 2)]


def transfer(package, tree, arguments, number):
    names = {"to_device": package.to_device, "tree": tree}
    return statement(f"to_device(tree, {arguments})", names, number)


@dataclasses.dataclass
class Node:
    data: object
    children: list


def family(leaves):
    """Dataclasses that each refer back to their parent, in an attribute that is no field."""
    parent = Node(None, [Node(numpy.zeros(1), []) for _ in range(leaves)])
    for child in parent.children:
        child.parent = parent
    return parent


def walks():
    for title, tree, arguments, sizes in (
        ("a tree that is in place", nested, "'cpu'", (1000, 10_000)),
        ("dataclasses with back-references, copied", family, "'cpu', copy=True", (100, 1000)),
    ):
        cases = {
            f"{n:,} leaves": transfer(ds, tree(n), arguments, 5 * sizes[1] // n) for n in sizes
        }
        report(f"to_device on {title}; 10x is linear", race(cases, 21), "us")


def moves():
    flat = [numpy.zeros(1) for _ in range(1000)]
    cases = {
        "in place": (flat, "'cpu'", 20),
        "in place, nested": (nested(1000), "'cpu'", 10),
        "copied": (flat, "'cpu', copy=True", 10),
        "to a virtual GPU": (flat, "0", 2),
    }
    with contextlib.ExitStack() as stack:
        packages = with_release()
        for package in packages.values():
            stack.enter_context(package.testing.virtual_gpus(1))
        for name, case in cases.items():
            times = race({title: transfer(each, *case) for title, each in packages.items()}, 21)
            report(f"to_device of 1,000 NumPy leaves, {name}", times, "us")


def cached_calls(cupy, scope, where):
    for title, code in (("one argument", "cached(8)"), ("a keyword too", "cached(8, dtype='f')")):
        decorators = {
            "cupy.memoize(for_each_device=True)": cupy.memoize(for_each_device=True),
            "cache_per_device": ds.cache_per_device,
        }
        contestants = {}
        for name, decorate in decorators.items():
            names = {"cached": decorate(lambda size, dtype=None: size)}
            contestants[name] = statement(code, names, 20_000, scope)
        report(f"A cached call with {title}, {where}", race(contestants, 41))


def main():
    creation()
    walks()
    moves()
    # That runtime has no events, which a first call on a GPU needs. Later ones are alike anywhere.
    cupy = free_runtime()
    cached_calls(cupy, ds.cpu, "in a scope, over a CUDA that costs nothing")
    cached_calls(cupy, None, "with no scope, over the same")


if __name__ == "__main__":
    main()
