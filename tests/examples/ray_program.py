"""What `test_ray.py` runs, inside a network namespace. Ray pickles this file's code by value."""

import asyncio
import contextlib
import fcntl
import io
import os
import runpy
import socket
import struct
import sys
import threading
import traceback

import numpy
import pytest
import ray

import devicestack as ds
from support import ROOT, WAIT
from support.children import placement


def tasks():
    @ray.remote(num_gpus=2)
    def scoped():
        with ds.device(1):
            return placement(), ds.num_gpus()

    @ray.remote(num_gpus=2)
    @ds.device(1)
    def decorated():
        return placement()

    @ray.remote(num_gpus=2)
    @ds.device(1)
    def generator():
        yield placement()

    assert ray.get([scoped.remote(), decorated.remote()]) == [((1, 1), 2), (1, 1)]
    assert [ray.get(each) for each in generator.remote()] == [(1, 1)]


def actors():
    @ray.remote(num_gpus=2)
    class Plain:
        def choose(self):
            ds.set_default_device(1)

        def look(self):
            return placement()

        @ds.device(0)
        def decorated(self):
            return placement()

    @ray.remote(num_gpus=2, max_concurrency=2)
    class Threaded:
        def __init__(self):
            self.together = threading.Barrier(2, timeout=WAIT)

        def look(self, gpu):
            with ds.device(gpu):
                self.together.wait()
                return placement()

    @ray.remote(num_gpus=2)
    class Async:
        def __init__(self):
            self.together = asyncio.Barrier(4)

        async def look(self, gpu):
            with ds.device(gpu, stream="new") as device:
                await self.together.wait()
                await device.wait()
                return placement()

    plain = Plain.remote()
    calls = [plain.choose.remote(), plain.decorated.remote(), plain.look.remote()]
    assert ray.get(calls) == [None, (0, 0), (1, 1)]
    del plain
    for kind, gpus in ((Threaded, [1, 0]), (Async, [1, 0, 0, 1])):
        actor = kind.remote()
        assert ray.get([actor.look.remote(gpu) for gpu in gpus]) == [(gpu, gpu) for gpu in gpus]
        del actor


def two_gpus():
    @ray.remote(num_gpus=2)
    class Copier:
        def copy(self, array):
            second = ds.to_gpu(ds.to_gpu(array, 0), 1)
            return second.device.id, ds.to_cpu(second).tolist()

    assert ray.get(Copier.remote().copy.remote(numpy.arange(3))) == (1, [0, 1, 2])


def serialisation():
    @ray.remote(num_gpus=2)
    def use(device, spec, scope, bound):
        with scope:
            inside = placement()
        return device, ds.cpu(), spec, inside, bound()

    spec = ds.DeviceSpec.parse("/gpu:1")
    with ds.testing.virtual_gpus(2), ds.device(1):
        bound = ds.bind(placement)
    found = ray.get(use.remote(ds.gpu(1), spec, ds.device(1, stream="new"), bound))
    assert found == (ds.gpu(1), ds.cpu(), spec, (1, 1), (1, 1))
    assert found[1] is ds.DummyDevice
    with pytest.raises(ds.DeviceUnavailableError, match="this process has 2 GPUs"):
        ray.get(use.remote(None, None, ds.device(2), None))


def local_device():
    """Slurm started Ray, so every worker has inherited the same rank."""

    @ray.remote
    def ask():
        with pytest.raises(ds.InvalidDeviceError, match="Ray seems to have started"):
            len(ds.DeviceLoader(range(4), shard="auto"))
        return ds.local_device().id

    assert ray.get([ask.options(num_gpus=n).remote() for n in (0, 1, 2)]) == [-1, 0, 0]


def example():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "docs/examples/ray_actors.py"), run_name="__main__")
    assert "The total is 4950" in output.getvalue()


def bring_up_loopback_alone():
    get_flags, set_flags, up, request = 0x8913, 0x8914, 1, struct.Struct("16sH22x")
    with socket.socket() as control:
        for _, name in socket.if_nameindex():
            if (
                request.unpack(fcntl.ioctl(control, get_flags, request.pack(name.encode(), 0)))[1]
                & up
            ):
                sys.exit(f"{name} is up, so this is no new network namespace. Ray must not start.")
        fcntl.ioctl(control, set_flags, request.pack(b"lo", up))


if __name__ == "__main__":
    bring_up_loopback_alone()
    os.environ.update(SLURM_LOCALID="1", SLURM_PROCID="1", SLURM_NTASKS="2")
    ray.init(
        address="local",
        num_cpus=6,
        num_gpus=4,
        include_dashboard=False,
        object_store_memory=100 << 20,
        runtime_env={"worker_process_setup_hook": "support.children.simulate_visible"},
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
    for name in sys.argv[2:]:
        try:
            globals()[name]()
            print(f"passed: {name}", flush=True)
        except BaseException:
            traceback.print_exc(file=sys.stdout)
    ray.shutdown()
