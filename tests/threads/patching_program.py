"""Use everything, and print each attribute of another library that has changed meanwhile.

The arguments are the optional libraries to use. "cupy" puts simulated GPUs under it.
"""

import asyncio
import concurrent.futures.thread
import functools
import importlib
import multiprocessing.pool  # noqa: F401 (a module is patched only once it has been imported)
import sys
import types

import numpy

import support

LIBRARIES = sys.argv[1:]
if "cupy" in LIBRARIES:
    support.simulate()
for name in LIBRARIES:
    importlib.import_module(name)
if "torch" in LIBRARIES:
    importlib.import_module("torch._dynamo")  # which patches PyTorch itself

import devicestack as ds  # noqa: E402

SOURCE = ds.__path__[0]


class Sampler(list):
    def set_epoch(self, epoch):
        pass


def is_ours(value, depth=2):
    """Whether it is, or directly holds, a function or an object of devicestack."""
    kind = type(value)
    if kind is types.FunctionType:
        return value.__code__.co_filename.startswith(SOURCE)
    if kind in (classmethod, staticmethod, types.MethodType):
        return is_ours(value.__func__)
    if kind is functools.partial:
        return is_ours(value.func)
    if kind in (list, tuple, set):
        return depth > 0 and any(is_ours(each, depth - 1) for each in list(value)[:100])
    module = vars(value if issubclass(kind, type) else kind).get("__module__")
    return type(module) is str and module.startswith("devicestack")


def attributes():
    """Those of every other module, and of every class, by their owner and their name."""
    owners = {}
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and name.split(".")[0] not in (__name__, "support"):
            owners[id(module)] = module.__name__, module
    classes = [object]
    for cls in classes:
        if id(cls) not in owners:
            owners[id(cls)] = f"{cls.__module__}.{cls.__qualname__}", cls
            classes += type.__subclasses__(cls)
    return {
        (key, f"{name}.{attribute}"): value
        for key, (name, owner) in owners.items()
        if not name.startswith(("devicestack", "simgpu"))
        for attribute, value in list(vars(owner).items())
    }


def report():
    for key, value in attributes().items():
        was_code = isinstance(BEFORE.get(key), (types.FunctionType, types.BuiltinFunctionType))
        if is_ours(value) or (was_code and value is not BEFORE[key]):
            print(key[1])


async def use_everything(libraries):
    pool = ds.DevicePool("all", stream="new")
    with ds.patch_threads(), ds.steer(lambda device, stream: None, *libraries, factories=True):
        ds.seed_all(0)
        ds.set_default_device(1)
        async with pool.lease() as dev:
            await ds.to_cpu_async(ds.to_gpu(numpy.ones(2)))
            await dev.wait()
            await asyncio.to_thread(ds.map_devices, ds.get_device, [0, 1])
            with concurrent.futures.ThreadPoolExecutor() as threads:
                threads.submit(ds.cache_per_device(ds.get_device)).result()
            list(ds.DeviceLoader(range(2), batch_size=1, sampler=Sampler([0, 1])))
            if "torch" in libraries:
                list(importlib.import_module("devicestack.torch").DataLoader(range(2)))
            report()
            for name, value in vars(asyncio.get_running_loop()).items():
                if is_ours(value):
                    print(f"loop.{name}")
        ds.set_default_device(None)


BEFORE = attributes()
if "cupy" in LIBRARIES:
    asyncio.run(use_everything([]))
else:
    steered = [name for name in ("torch", "jax") if name in LIBRARIES]
    with ds.testing.virtual_gpus(2, libraries=steered):
        asyncio.run(use_everything(steered))
