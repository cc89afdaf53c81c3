"""Serve a PyTorch model from a pool of GPUs, with one replica on each.

Run `python serve_torch.py`, which uses every GPU, or the CPU if there is none. With
`--virtual 4`, the same program runs on four virtual GPUs. It needs PyTorch, and no CuPy.
"""

import argparse
import asyncio
import collections
import contextlib

import torch

import devicestack as ds

FEATURES, CLASSES = 16, 4


def build_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.ReLU(), torch.nn.Linear(32, CLASSES)
    return torch.nn.Sequential(*layers).eval()


def prepare(rows):
    """Standardise each row, on the device in scope."""
    x = ds.to_device(rows)
    return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)


class Server:
    def __init__(self, model, devices):
        self.pool = ds.DevicePool(devices, per_device=2)
        replicas = ds.replicate(model, self.pool.devices)
        self.replicas = dict(zip(self.pool.devices, replicas, strict=True))

    async def predict(self, rows):
        """The scores, and the device that computed them."""
        async with self.pool.lease() as device:
            x = prepare(rows)
            await asyncio.sleep(0)  # other requests run here, on their own GPUs
            with torch.no_grad():
                scores = self.replicas[device](x)
        # The lease has waited for the GPU, while other requests ran.
        return ds.to_cpu(scores), str(scores.device)


async def serve(requests):
    server = Server(build_model(), "all")
    return await asyncio.gather(*map(server.predict, requests))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual", type=int, metavar="N", help="use N virtual GPUs")
    count = parser.parse_args().virtual
    requests = torch.normal(5, 2, (24, 8, FEATURES))
    with ds.testing.virtual_gpus(count, libraries=["torch"]) if count else contextlib.nullcontext():
        answers = asyncio.run(serve(requests))

    model = build_model()
    for rows, (scores, _) in zip(requests, answers, strict=True):
        torch.testing.assert_close(scores, model(prepare(rows)), atol=1e-3, rtol=0)
    for device, served in sorted(collections.Counter(device for _, device in answers).items()):
        print(f"{device}{' (virtual)' if count else ''} served {served} requests")
    print(f"All {len(answers)} answers match the CPU's.")


if __name__ == "__main__":
    main()
