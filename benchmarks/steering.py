"""What `steer` costs a PyTorch operation, and a scope.

The GPUs are virtual, and PyTorch's calls to CUDA are not timed: a CPU build has none.

Targets, as a limit and an aim: an operation 1.05 and 1; a scope 2 and 1 times the two nested by
hand. A steered scope misses, because it has no short cut.
"""

import contextlib
import os
from unittest import mock

import devicestack as ds
from devicestack._arrays.find_kind import of_library

from .harness import optional, race, report, statement


def steered(*libraries, scope=contextlib.nullcontext, **options):
    @contextlib.contextmanager
    def inside():
        with ds.steer(*libraries, **options), scope():
            yield

    return inside


def operations(torch):
    names = {"x": torch.ones(4)}
    times = {
        "no steer": statement("x + x", names, 10_000, ds.cpu),
        'steer("torch")': statement("x + x", names, 10_000, steered("torch", scope=ds.cpu)),
        "with factories, in a CPU scope": statement(
            "x + x", names, 10_000, steered("torch", scope=ds.cpu, factories=True)
        ),
        "PyTorch's own device mode": statement("x + x", names, 10_000, lambda: torch.device("cpu")),
    }
    report("A PyTorch operation on 4 numbers", race(times, 41))


def scopes(name, own_scope, ours, its):
    names = {"device": ds.device, "own": own_scope, "ours": ours, "its": its}
    alone = "with device(ours): pass"
    times = {
        "ours and its own, by hand": statement("with device(ours), own(its): pass", names, 2_000),
        "steered": statement(alone, names, 2_000, steered(name, factories=True)),
    }
    report(f"A scope for {ours}, in devicestack and {name}", race(times, 41))


def main():
    os.environ["JAX_PLATFORMS"] = "cpu"
    if torch := optional("torch"):
        torch.set_num_threads(1)
        operations(torch)
        scopes("torch", torch.device, "cpu", "cpu")
        with ds.testing.virtual_gpus(2):
            # The stand-in's own mode and follower would be timed too, so PyTorch is only told
            # that it has the GPU. No tensor is made.
            with mock.patch.object(of_library("torch"), "lacks", lambda device: None):
                scopes("torch", torch.device, "cuda:1", "cuda:1")
    if jax := optional("jax"):
        with ds.testing.virtual_gpus(2, libraries=["jax"]):
            scopes("jax", jax.default_device, "cuda:1", jax.devices("gpu")[1])
        scopes("jax", jax.default_device, "cpu", jax.devices("cpu")[0])
    if not torch or not jax:
        print("\nPyTorch or JAX is not installed, and was not timed.")


if __name__ == "__main__":
    main()
