"""The array layer's own cost, on the CPU."""

import numpy

import devicestack as ds

from .harness import race, report, statement


def main():
    names = {"numpy": numpy, "xp": ds.xp, "to_device": ds.to_device}
    zeros = {
        "numpy.zeros(1)": statement("numpy.zeros(1)", names, 20_000),
        "xp.zeros(1), no scope": statement("xp.zeros(1)", names, 20_000),
        "xp.zeros(1), CPU scope": statement("xp.zeros(1)", names, 20_000, ds.cpu),
    }
    report("Create an array", race(zeros, 61))

    def walk(leaves):
        tree = [{"x": numpy.zeros(1), "y": (numpy.zeros(1),)} for _ in range(leaves // 2)]
        return statement("to_device(tree, 'cpu')", {**names, "tree": tree}, 50_000 // leaves)

    walks = {f"{leaves:,} leaves": walk(leaves) for leaves in (1_000, 10_000)}
    report("to_device on a tree that is in place; 10x is linear", race(walks, 21), "us")

    tree = [numpy.zeros(1) for _ in range(1_000)]
    moves = {
        "in place": statement("to_device(tree, 'cpu')", {**names, "tree": tree}, 20),
        "copied": statement("to_device(tree, 'cpu', copy=True)", {**names, "tree": tree}, 10),
        "to a virtual GPU": statement("to_device(tree, 0)", {**names, "tree": tree}, 2),
    }
    with ds.testing.virtual_gpus(1):
        report("to_device of 1,000 NumPy leaves", race(moves, 21), "us")


if __name__ == "__main__":
    main()
