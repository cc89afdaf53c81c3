"""Take off the patches that the library puts on for the life of a process."""

import functools
import sys

import devicestack as ds
from devicestack import _process_changes
from devicestack._core import thread


def remove():
    patch = sys.modules.get("devicestack._threads.patch")
    for subject, undos in _process_changes._held.copy() if patch else ():
        if subject is patch._wrap_libraries:
            _process_changes._release(subject, undos)
    if ds._follow_threads not in thread.at_first_gpu:
        thread.at_first_gpu.append(ds._follow_threads)
        if (fast := sys.modules.get("devicestack._core.fast")) is not None:
            fast._forget()  # its short cut assumes that a GPU has been chosen before
    if (cupy := sys.modules.get("cupy")) is not None:
        _remove_from_cupy(cupy)
    # Any other class whose `set_epoch` a loader wraps belongs to one test.
    sampler = getattr(sys.modules.get("torch.utils.data"), "DistributedSampler", None)
    if sampler is not None:
        sampler.set_epoch = getattr(sampler.set_epoch, "__wrapped__", sampler.set_epoch)


def _remove_from_cupy(cupy):
    if type(cupy.random._generator._random_states) is not dict:
        cupy.random._generator._random_states = {}
    ours = sys.modules.get("devicestack._backends.cuda.fft_and_random")
    if ours is None or not ours._installed:
        return
    ours._installed = False
    if getattr(cupy.fft._fft, "get_plan_cache", None) is ours._PlansOfThisStream:
        cupy.fft._fft.get_plan_cache = cupy.fft.config.get_plan_cache
    curand = sys.modules.get("cupy_backends.cuda.libs.curand")
    for name, function in list(vars(curand).items()) if curand else ():
        if isinstance(function, functools.partial) and function.func is ours._draw_in_turn:
            setattr(curand, name, function.args[0])
