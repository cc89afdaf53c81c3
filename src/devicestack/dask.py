"""A Dask worker plugin that gives each worker one GPU. It needs the `dask` extra."""

from __future__ import annotations

import functools
import os
import pickle
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

try:
    from distributed import WorkerPlugin
    from distributed.threadpoolexecutor import ThreadPoolExecutor as DaskThreadPool
except ModuleNotFoundError as _error:
    _error.add_note("devicestack.dask needs Dask's scheduler: pip install distributed")
    raise

from ._backends import count_or_explain
from ._core.background import without_scopes
from ._core.device import Device, from_id
from ._core.handoff import Job
from ._core.resolve import set_default_device
from ._errors import DeviceUnavailableError
from ._hardware.gpus import check_cuda_available

__all__ = ["DevicePlugin"]

# How long a claim lasts for a worker that has not yet joined the scheduler.
_JOINING_SECONDS = 60


class DevicePlugin(WorkerPlugin):
    """Spread each host's workers over its GPUs, and run every task thread on its worker's GPU.

    Register it with `client.register_plugin(DevicePlugin())`. A late or restarted worker takes the
    GPU with the fewest workers. With no GPU, tasks run on the CPU, and the client warns once.
    The scheduler keeps the count, so it needs devicestack installed too.
    """

    name = "devicestack"
    idempotent = True

    async def setup(self, worker: Any) -> None:
        count = count_or_explain()
        pool = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
        reply = await worker.scheduler.run_function(
            function=pickle.dumps(_claim),
            args=pickle.dumps((worker.address, worker.name, pool, count)),
        )
        if reply["status"] != "OK":
            raise RuntimeError(f"The scheduler could not assign a GPU: {reply['exception_text']}")
        gpu, is_first = reply["result"]
        if count:
            set_default_device(gpu)
            _bind_tasks(worker, from_id(gpu))
        elif is_first:
            worker.log_event("warn", _warning())

    def teardown(self, worker: Any) -> None:
        if vars(worker).pop("execute", None) is not None:
            for executor in _thread_pools(worker):
                vars(executor).pop("submit", None)
            set_default_device(None)


def _thread_pools(worker: Any) -> list[Any]:
    # The "offload" pool runs no tasks, and all workers of a process share it.
    pools = (pool for name, pool in worker.executors.items() if name != "offload")
    return [pool for pool in pools if isinstance(pool, (DaskThreadPool, ThreadPoolExecutor))]


def _bind_tasks(worker: Any, device: Device) -> None:
    """Workers may share a process, so the process's default alone would not do."""
    execute = worker.execute

    # Each Dask task has an asyncio task of its own, whose context its thread then copies.
    async def execute_on_device(*args: Any, **kwargs: Any) -> Any:
        device.use()
        return await execute(*args, **kwargs)

    worker.execute = execute_on_device
    for executor in _thread_pools(worker):  # so that it holds with the loop hooks off, too
        executor.submit = functools.partial(_submit, executor.submit)


def _submit(submit: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return without_scopes(submit, Job(function), *args, **kwargs)


def _warning() -> dict[str, bytes]:
    reason = ""
    try:
        check_cuda_available()
    except DeviceUnavailableError as error:
        reason = str(error)
    message = f"DevicePlugin found no GPU, so tasks run on the CPU. {reason}"
    return {"message": pickle.dumps(message), "category": pickle.dumps(RuntimeWarning)}


def _claim(
    address: str, name: object, pool: object, count: int, dask_scheduler: Any
) -> tuple[int, bool]:
    """On the scheduler: the least used GPU, and whether this is the first worker without one."""
    state = vars(dask_scheduler).setdefault("_devicestack", {"claims": {}, "warned": False})
    claims, now = state["claims"], time.monotonic()
    if not count:
        is_first, state["warned"] = not state["warned"], True
        return -1, is_first
    for other, (other_name, _, _, expires) in list(claims.items()):
        replaced = other == address or other_name == name
        if replaced or (other not in dask_scheduler.workers and now >= expires):
            del claims[other]
    taken = [gpu for _, other_pool, gpu, _ in claims.values() if other_pool == pool]
    gpu = min(range(count), key=taken.count)
    joined = address in dask_scheduler.workers
    claims[address] = name, pool, gpu, now if joined else now + _JOINING_SECONDS
    return gpu, False
