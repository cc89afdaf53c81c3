"""A FastAPI service that shares its GPUs between requests.

Serve it from this folder with `uvicorn service:app`. With no GPU it uses the CPU.
"""

import asyncio
from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.responses import JSONResponse

import devicestack as ds

patch = ds.patch_threads()  # so that scopes reach FastAPI's own threads
pool = ds.DevicePool("all", per_device=2)
app = FastAPI()


async def lease():
    """It must be `async def`: FastAPI runs a plain `def` in a context that it throws away."""
    async with pool.lease(timeout=30) as device:
        yield device


Leased = Annotated[ds.Device, Depends(lease)]


@app.exception_handler(TimeoutError)
async def overloaded(request, error):
    return JSONResponse({"detail": "Every GPU is busy. Try again later."}, status_code=503)


@app.get("/load")
async def load():
    return {"busy": {str(each): n for each, n in pool.busy.items()}, "waiting": pool.waiting}


def infer(device):
    """Stands for your model. It calls CuPy directly, and knows nothing of scopes."""
    module = ds.get_array_module(device.xp.empty(0))
    return {
        "asked": str(device),
        "landed": str(ds.get_device_from_array(module.zeros(16))),
        "stream": module.cuda.get_current_stream().ptr if hasattr(module, "cuda") else None,
    }


@app.get("/async")
async def async_endpoint(device: Leased):
    result = infer(device)
    await device.wait()  # other requests run here, on their own GPUs and streams
    return {**infer(device), "stream_before": result["stream"]}


@app.get("/offloaded")
async def offloaded_endpoint(device: Leased):
    return await asyncio.to_thread(infer, device)


@app.get("/sync")
def sync_endpoint(device: Leased):
    return infer(device)
