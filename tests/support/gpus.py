"""Simulated GPUs, and one view of virtual, simulated and real ones."""

import functools
import importlib
import importlib.metadata
import importlib.util
import itertools
import os
import shutil
import sys
import textwrap
import threading

import devicestack as ds
import support
from devicestack import _backends

CYCLES = 100_000_000
_numbers = itertools.count(1)


def skip_or_fail(reason, name):
    """CI names what it has installed in TESTS_REQUIRE, so that a skip cannot hide a gap."""
    import pytest

    if name in os.environ.get("TESTS_REQUIRE", "").split():
        pytest.fail(f"{reason}, but TESTS_REQUIRE names {name}")
    pytest.skip(reason)


def installed(module):
    """Skips without it, and imports only the packages around it."""
    parts = module.split(".")
    for name in itertools.accumulate(parts, "{}.{}".format):
        if importlib.util.find_spec(name) is None:
            skip_or_fail(f"{name} is not installed", parts[0])


def need(module):
    installed(module)
    return importlib.import_module(module)


def why_no_simulator():
    if importlib.util.find_spec("cupy_backends") is None:  # which stays when `cupy` is hidden
        return "the CuPy wheel is not installed"
    if sys.platform != "linux" or shutil.which("cc") is None:
        return "simulated GPUs need Linux and a C compiler"
    return None


def need_simulator():
    if (reason := why_no_simulator()) is not None:
        skip_or_fail(reason, "simgpu")


def rehearsed_gpus():
    """How many simulated GPUs stand in for real ones, in a rehearsal of the hardware run."""
    return int(os.environ.get("TESTS_REHEARSE") or 0)


def without_nvml():
    """It would count this machine's real GPUs."""
    from devicestack._backends.cuda import nvml

    nvml.LIBRARY = "no-such-library"


@functools.cache
def can_simulate_torch():
    """Whether CuPy and PyTorch are both built for CUDA 13. That PyTorch brings NVRTC too."""
    names = "cupy-cuda13x", "torch", "nvidia-cudnn-cu13"
    return all(any(importlib.metadata.distributions(name=name)) for name in names)


def need_simulated_torch():
    if not can_simulate_torch():
        skip_or_fail("needs PyTorch for CUDA 13 and cupy-cuda13x", "torch_cuda")


def simulate(gpus=4, hide_nvml=True, torch=False, cupy=True):
    """With `torch`, PyTorch gets the same GPUs. Without `cupy`, the program cannot import that."""
    import simgpu

    if hide_nvml:
        without_nvml()
    support.machine = simgpu.install(gpus, torch=torch)
    if not cupy:
        sys.modules["cupy"] = None
    return support.machine


def rehearse():
    """Puts simulated GPUs in the place of real ones, if this is a rehearsal. Returns how many."""
    if gpus := rehearsed_gpus():
        simulate(gpus, torch=can_simulate_torch())
    if os.environ.get("TESTS_WITHOUT_CUPY"):
        sys.modules["cupy"] = None
    return gpus


@functools.cache
def _spin_kernel(cupy):
    source = """extern "C" __global__ void spin(long long cycles) {
        long long began = clock64();
        while (clock64() - began < cycles);
    }"""
    return cupy.RawKernel(source, "spin")


def spin(cupy, cycles=CYCLES):
    """Keep the current stream busy, by default for about 50 ms."""
    _spin_kernel(cupy)((1,), (1,), (importlib.import_module("numpy").int64(cycles),))


def started_torch():
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def values(array):
    return set(ds.to_cpu(array).tolist())


class Gpus:
    """`gpus[i]` is GPU `i`, wrapped round so that a test also runs on a single GPU."""

    def __init__(self, kind):
        self.kind = kind
        self.count = _backends.active.count()
        self.machine = support.machine if kind == "simulated" else None
        self.has_arrays = kind == "virtual" or _backends.cuda.cupy is not None
        self.has_kernels = kind != "simulated" or can_simulate_torch()
        self.new = "new" if self.has_arrays else None  # for `stream=`, which needs CuPy
        # PyTorch, where it is on these GPUs too. Every check of placement then includes it.
        self.torch = None if kind == "virtual" else started_torch()

    @property
    def module(self):
        """CuPy, or the virtual GPUs' arrays."""
        self.need_cupy()
        return _backends.active.memory().module

    def need_cupy(self):
        if not self.has_arrays:
            skip_or_fail("needs CuPy", "")

    def python(self, script, **options):
        """`support.python`, in a process that has GPUs like these."""
        head = "import support; support.rehearse()\n"
        return support.python(head + textwrap.dedent(script), **options)

    def __getitem__(self, index):
        return index % self.count

    def need(self, count):
        if self.count < count:
            skip_or_fail(f"needs {count} GPUs", "")

    def need_kernels(self):
        if not self.has_kernels:
            skip_or_fail("needs NVRTC, to run kernels on simulated GPUs", "torch_cuda")

    def need_hardware(self, what):
        """Skips on simulated GPUs, which lack `what`."""
        if self.kind == "simulated":
            skip_or_fail(f"needs {what}, which is not simulated", "")

    def landed(self):
        """Where the plain libraries allocate, which no part of a scope can fake."""
        found = set()
        if self.torch is not None:
            found.add(self.torch.empty(0, device="cuda").device.index)
        if self.has_arrays:
            found.add(self.module.empty(1).device.id)
        assert len(found) == 1, f"PyTorch and CuPy are on GPUs {found}"
        return found.pop()

    def both(self):
        return ds.get_device().id, self.landed()

    def streams(self):
        """The pointer of the current stream on each of four GPUs; 0 where there is none."""
        count = self.count if self.kind != "virtual" and self.has_arrays else 0
        return tuple(
            self.module.cuda.get_current_stream(n).ptr if n < count else 0 for n in range(4)
        )

    def stall(self, stream=None, cycles=CYCLES):
        """Hold a stream back, so that a missing wait shows. Simulated ones are always late."""
        if self.kind == "real":
            with stream or self.module.cuda.get_current_stream():
                spin(self.module, cycles)

    def hold(self):
        """Stop the current stream until the returned event is set."""
        release = threading.Event()
        stream = self.module.cuda.get_current_stream()
        stream.launch_host_func(lambda _: release.wait(support.WAIT), None)
        return release

    def late_copy(self, source, cycles=CYCLES):
        """Stands for a kernel that reads `source`, which the current stream has yet to run."""
        copy = self.module.empty_like(source)
        self.stall(cycles=cycles)
        copy.data.copy_from_device_async(source.data, source.nbytes)
        return copy

    def late_write(self):
        """An array that the current stream has yet to fill, and what it will then hold."""
        value = next(_numbers) % 100 + 1
        array = self.module.empty(4096, "u1")
        self.stall()
        array.data.memset_async(value, array.nbytes)
        return array, {value}

    def set_raw(self, gpu):
        if self.kind == "virtual":
            ds.gpu(gpu).create_context().use()
        elif self.has_arrays:
            self.module.cuda.runtime.setDevice(gpu)
        else:
            self.torch.cuda.set_device(gpu)


def cupy_gpus(kind):
    gpus = Gpus(kind)
    gpus.set_raw(0)
    yield gpus
    if gpus.machine is not None:
        gpus.machine.memory_per_gpu = 8 << 30
        gpus.machine.drain()
    _backends.active.memory().release()
    gpus.set_raw(0)
