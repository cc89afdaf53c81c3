"""A small framework, and data-parallel training with it.

Run it on your devices, or with `--virtual 4`.
"""

import argparse
import contextlib
from dataclasses import dataclass

import numpy

import devicestack as ds


@dataclass
class Layer:
    """A dataclass is a tree, so `to_gpu` and `to_device` move it with no help."""

    weight: object
    bias: object

    @classmethod
    def new(cls, inputs, outputs, random, device=None):
        weight = random.normal(0, inputs**-0.5, (inputs, outputs))
        return ds.to_device(cls(weight, numpy.zeros(outputs)), ds.as_device(device))


def linear(layer, x):
    """An operator follows its inputs, whatever scope its caller has open."""
    with ds.check_same_device(layer=layer, x=x):
        return x @ layer.weight + layer.bias


def tanh(x):
    with ds.get_device_from_array(x):
        return ds.xp.tanh(x)


def loss_and_gradients(model, share):
    """Each sample's loss, and the gradients, with a new first axis to be gathered along."""
    x, y = share
    hidden = tanh(linear(model[0], x))
    error = linear(model[1], hidden) - y
    back = error @ model[1].weight.T * (1 - hidden**2)
    pairs = (x, back), (hidden, error)
    return error**2 / 2, [((a.T @ b)[None], b.sum(axis=0)[None]) for a, b in pairs]


def update(model, change):
    for layer, step in zip(model, change, strict=True):
        layer.weight += step.weight
        layer.bias += step.bias


def train(devices, steps=60, rate=0.1):
    """Returns the loss at each step, and each device's model."""
    random = numpy.random.default_rng(0)
    x = random.normal(size=(250, 4))
    y = numpy.sin(x[:, :1]) + x[:, 1:2] / 2
    shares = ds.split_and_load((x, y), devices, even_split=False)
    with ds.device("cpu"):
        replicas = ds.replicate([Layer.new(4, 16, random), Layer.new(16, 1, random)], devices)
    losses = []
    for _ in range(steps):
        results = ds.map_devices(loss_and_gradients, devices, replicas, shares)
        with ds.device(devices[0]):
            errors, gradients = ds.gather(results)
            losses.append(float(errors.mean()))
            change = [Layer(*(-rate / len(x) * a.sum(axis=0) for a in each)) for each in gradients]
        ds.map_devices(update, devices, replicas, ds.replicate(change, devices))
    return losses, ds.to_cpu(replicas)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual", type=int, metavar="N")
    count = parser.parse_args().virtual
    with ds.testing.virtual_gpus(count) if count else contextlib.nullcontext():
        history, _ = train(ds.try_all_gpus())
        print(f"On {ds.try_all_gpus()} the loss fell from {history[0]:.4f} to {history[-1]:.4f}")
