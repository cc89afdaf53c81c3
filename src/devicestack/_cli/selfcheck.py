"""Run nested scopes in threads and tasks on every device, and see where arrays land."""

from __future__ import annotations

import asyncio
import os
import threading
from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.resolve import get_device, get_device_from_array
from .._hardware.gpus import current_gpu, is_available, try_all_gpus
from .._threads.subclasses import ThreadPoolExecutor

Check = dict[str, Any]


def run(kernels: bool) -> dict[str, Any]:
    gpus = try_all_gpus() if is_available() else []
    devices = [*gpus, DummyDevice]
    # Each device is paired with the next one, which is entered inside it.
    pairs = list(zip(devices, devices[1:] + devices[:1], strict=True))
    checks = _in_threads(pairs) + asyncio.run(_in_tasks(pairs))
    gaps = [] if gpus else ["placement on a GPU, because none is usable."]
    if not _has_numpy():
        gaps.append("real arrays, because NumPy is not installed. Only the devices were compared.")
    real = [] if _backends.active.virtual else gpus
    if real and not kernels:
        gaps.append("kernels, because of --no-kernels.")
    tried = [_try_kernel(gpu) for gpu in real if kernels]
    ok = all(each["ok"] for each in (*checks, *tried))
    return {"checks": checks, "kernels": tried, "not_checked": gaps, "ok": ok}


def _try_kernel(gpu: Device) -> Check:
    """Allocation needs only the driver. A kernel needs the toolkit's compiler and headers too."""
    try:
        with gpu:
            cupy = _backends.active.memory().module
            # The cache on disk could hide a missing compiler, so the source is new each time.
            source = f"y = 2 * x /* {os.urandom(8).hex()} */"
            double = cupy.ElementwiseKernel("int32 x", "int32 y", source, "devicestack_check")
            found = double(cupy.asarray([1, 2, 3], "int32")).get().tolist()
        error = None if found == [2, 4, 6] else f"doubling [1, 2, 3] gave {found}"
    except Exception as failure:
        error = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    return {"device": str(gpu), "ok": error is None, "error": error}


def _has_numpy() -> bool:
    try:
        return import_numpy() is not None
    except ImportError:
        return False


def _check(where: str, asked: Device) -> Check:
    reported = get_device()
    if not _has_numpy():
        landed = current_gpu() if reported.id >= 0 else reported
    else:
        # The plain module, not `xp`, which would put a wrong thread right by itself.
        module = _backends.active.memory().module if reported.id >= 0 else import_numpy()
        landed = get_device_from_array(module.empty(1))
    names = {"asked": str(asked), "reported": str(reported), "landed": str(landed)}
    return {"where": where, **names, "ok": asked == reported == landed}


def _in_threads(pairs: list[tuple[Device, Device]]) -> list[Check]:
    together = threading.Barrier(len(pairs))

    def work(outer: Device, inner: Device) -> list[Check]:
        try:
            with outer:
                with inner:
                    together.wait()
                    nested = _check("thread, inner scope", inner)
                return [nested, _check("thread, after inner scope", outer)]
        except threading.BrokenBarrierError:  # another thread has the real error
            return []
        except BaseException:
            together.abort()
            raise

    with ThreadPoolExecutor(len(pairs)) as pool:
        jobs = [pool.submit(work, *pair) for pair in pairs]
        return [check for job in jobs for check in job.result()]


async def _in_tasks(pairs: list[tuple[Device, Device]]) -> list[Check]:
    async def work(outer: Device, inner: Device) -> list[Check]:
        with outer:
            with inner:
                await asyncio.sleep(0)
                nested = _check("task, inner scope", inner)
            await asyncio.sleep(0)
            after = _check("task, after inner scope", outer)
            return [nested, after, await asyncio.to_thread(_check, "task, in to_thread", outer)]

    results = await asyncio.gather(*(work(*pair) for pair in pairs))
    return [check for result in results for check in result]
