"""A device scope for PyTorch, CuPy and JAX that holds across `await`."""

from . import _old_pickles
from ._core import thread as _thread
from ._core.choice import as_device
from ._core.device import Device, DummyDevice, cpu, gpu
from ._core.resolve import (
    get_default_device,
    get_device,
    get_device_from_array,
    get_device_from_id,
    set_default_device,
)
from ._core.scope import Scope, device, device_stack
from ._errors import (
    DeviceError,
    DeviceMismatchError,
    DeviceUnavailableError,
    InvalidDeviceError,
    LoaderWarning,
    ScopeWarning,
)
from ._names.spec import DeviceSpec

__version__ = "0.5.0"

# The upper layers load at first use, which keeps `import devicestack` fast.
_LAZY = {
    "._argument_types": ("DeviceLike",),
    "._hardware.gpus": (
        "DeviceInfo",
        "check_cuda_available",
        "current_gpu",
        "device_info",
        "is_available",
        "local_device",
        "num_gpus",
        "try_all_gpus",
        "try_gpu",
    ),
    "._hardware.claims": ("claim_gpu",),
    "._hardware.device_lists": ("resolve_devices",),
    "._hardware.memory": ("MemoryInfo", "emptiest_gpu", "memory_info"),
    "._threads.bound": ("bind",),
    "._threads.patch": ("patch_threads",),
    "._threads.subclasses": ("Thread", "ThreadPoolExecutor"),
    "._arrays.namespace": ("xp",),
    "._arrays.dispatch": ("check_same_device", "get_array_module", "numpy_fallback"),
    "._arrays.cache": ("cache_per_device",),
    "._arrays.to_cpu_async": ("to_cpu_async",),
    "._arrays.seeding": ("seed_all",),
    "._arrays.usage": ("MemoryStats", "empty_cache", "memory_stats", "placement"),
    "._arrays.transfer": ("to_cpu", "to_device", "to_gpu"),
    "._multi_gpu.map_devices": ("map_devices",),
    "._multi_gpu.split_gather": ("gather", "replicate", "split_and_load"),
    "._leases.pool": ("DevicePool",),
    "._steer": ("steer",),
    "._loader.loader": ("DeviceLoader",),
    "._loader.per_worker": ("per_worker",),
    "._loader.sample": ("sample_rng",),
}


def _follow_threads() -> bool:
    from ._threads.patch import follow_threads

    return follow_threads()


_thread.at_first_gpu.append(_follow_threads)


def _publish(value: object) -> object:
    """Make a function pickle by its public name."""
    if type(value) is type(_publish):
        value.__module__ = __name__
    return value


for _value in list(globals().values()):
    _publish(_value)
_old_pickles.provide_names()

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import testing as testing
    from ._argument_types import DeviceLike
    from ._arrays.cache import cache_per_device
    from ._arrays.dispatch import check_same_device, get_array_module, numpy_fallback
    from ._arrays.namespace import xp
    from ._arrays.seeding import seed_all
    from ._arrays.to_cpu_async import to_cpu_async
    from ._arrays.transfer import to_cpu, to_device, to_gpu
    from ._arrays.usage import MemoryStats, empty_cache, memory_stats, placement
    from ._hardware.claims import claim_gpu
    from ._hardware.device_lists import resolve_devices
    from ._hardware.gpus import (
        DeviceInfo,
        check_cuda_available,
        current_gpu,
        device_info,
        is_available,
        local_device,
        num_gpus,
        try_all_gpus,
        try_gpu,
    )
    from ._hardware.memory import MemoryInfo, emptiest_gpu, memory_info
    from ._leases.pool import DevicePool
    from ._loader.loader import DeviceLoader
    from ._loader.per_worker import per_worker
    from ._loader.sample import sample_rng
    from ._multi_gpu.map_devices import map_devices
    from ._multi_gpu.split_gather import gather, replicate, split_and_load
    from ._steer import steer
    from ._threads.bound import bind
    from ._threads.patch import patch_threads
    from ._threads.subclasses import Thread, ThreadPoolExecutor
else:

    def __getattr__(name):
        from importlib import import_module

        if name == "testing":
            return import_module(".testing", __name__)
        for module, names in _LAZY.items():
            if name in names:
                value = globals()[name] = _publish(getattr(import_module(module, __name__), name))
                return value
        raise AttributeError(f"module 'devicestack' has no attribute {name!r}")

    def __dir__():
        return sorted({*__all__, "__version__", "testing"})


del TYPE_CHECKING

__all__ = [
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceLike",
    "DeviceLoader",
    "DeviceMismatchError",
    "DevicePool",
    "DeviceSpec",
    "DeviceUnavailableError",
    "DummyDevice",
    "InvalidDeviceError",
    "LoaderWarning",
    "MemoryInfo",
    "MemoryStats",
    "Scope",
    "ScopeWarning",
    "Thread",
    "ThreadPoolExecutor",
    "as_device",
    "bind",
    "cache_per_device",
    "check_cuda_available",
    "check_same_device",
    "claim_gpu",
    "cpu",
    "current_gpu",
    "device",
    "device_info",
    "device_stack",
    "emptiest_gpu",
    "empty_cache",
    "gather",
    "get_array_module",
    "get_default_device",
    "get_device",
    "get_device_from_array",
    "get_device_from_id",
    "gpu",
    "is_available",
    "local_device",
    "map_devices",
    "memory_info",
    "memory_stats",
    "num_gpus",
    "numpy_fallback",
    "patch_threads",
    "per_worker",
    "placement",
    "replicate",
    "resolve_devices",
    "sample_rng",
    "seed_all",
    "set_default_device",
    "split_and_load",
    "steer",
    "to_cpu",
    "to_cpu_async",
    "to_device",
    "to_gpu",
    "try_all_gpus",
    "try_gpu",
    "xp",
]
