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


def loss_and_gradients(model, x, y):
    hidden = tanh(linear(model[0], x))
    error = linear(model[1], hidden) - y
    back = error @ model[1].weight.T * (1 - hidden**2)
    gradients = [Layer(x.T @ back, back.sum(axis=0)), Layer(hidden.T @ error, error.sum(axis=0))]
    return (error**2).sum() / 2, gradients


def train(devices, steps=60, rate=0.1):
    """Returns the loss at each step."""
    random = numpy.random.default_rng(0)
    x = random.normal(size=(250, 4))
    y = numpy.sin(x[:, :1]) + x[:, 1:2] / 2
    xs, ys = (ds.split_and_load(each, devices, even_split=False) for each in (x, y))
    losses = []
    with ds.device(devices[0]):
        model = [Layer.new(4, 16, random), Layer.new(16, 1, random)]
        for _ in range(steps):
            replicas = [ds.to_device(model, device) for device in devices]
            results = ds.to_device(ds.map_devices(loss_and_gradients, devices, replicas, xs, ys))
            losses.append(float(sum(loss for loss, _ in results)) / len(x))
            for at, layer in enumerate(model):
                layer.weight -= rate / len(x) * sum(found[at].weight for _, found in results)
                layer.bias -= rate / len(x) * sum(found[at].bias for _, found in results)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual", type=int, metavar="N")
    count = parser.parse_args().virtual
    with ds.testing.virtual_gpus(count) if count else contextlib.nullcontext():
        history = train(ds.try_all_gpus())
        print(f"On {ds.try_all_gpus()} the loss fell from {history[0]:.4f} to {history[-1]:.4f}")
