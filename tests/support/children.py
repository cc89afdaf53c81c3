"""Jobs for worker processes, which must be importable there."""

import os

import devicestack as ds
import support


def simulate():
    if support.machine is None:
        support.simulate()


def simulate_visible():
    """Ray sets CUDA_VISIBLE_DEVICES for each task, after this has run in the worker."""
    from simgpu import Machine

    def visible(self):
        return len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))

    Machine.gpus = property(visible, lambda self, gpus: None)
    support.simulate()


def placement():
    import cupy

    return ds.get_device().id, cupy.empty(1).device.id


def contexts():
    return sorted(support.machine.contexts)


def after_fork():
    """What a child says of its GPUs, having shown that the CPU works."""
    with ds.device("cpu"):
        batches = [batch.tolist() for batch in ds.DeviceLoader(range(3), batch_size=2)]
        assert batches == [[0, 1], [2]]
    available = ds.is_available()
    try:
        with ds.device(0):
            return available, placement()
    except ds.DeviceUnavailableError as error:
        return available, str(error)
