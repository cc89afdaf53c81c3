"""Train a PyTorch model on scikit-learn's digits, stop in mid-epoch, and resume in a new process.

    python digits.py whole.pt
    python digits.py resumed.pt --steps 70 && python digits.py resumed.pt

Both files end with the same weights. It uses a GPU if CuPy and PyTorch both have one.
"""

import argparse
from pathlib import Path

import numpy
import torch
from sklearn.datasets import load_digits

import devicestack as ds

EPOCHS = 4


class BalancedSampler(torch.utils.data.WeightedRandomSampler):
    """Resuming needs an order that depends on the epoch alone. The loader calls `set_epoch`."""

    def __init__(self, labels):
        super().__init__(
            1 / numpy.bincount(labels)[labels], len(labels), generator=torch.Generator()
        )

    def set_epoch(self, epoch):
        self.generator.manual_seed(epoch)


def add_noise(item):
    image, label = item
    return image + ds.sample_rng().normal(0, 0.05, image.shape).astype("f"), label


def train(path, steps=None, workers=2):
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("f")
    device = ds.try_gpu() if torch.cuda.is_available() else ds.cpu()
    loader = ds.DeviceLoader(
        list(zip(images, labels, strict=True)),
        device=device,
        batch_size=32,
        sampler=BalancedSampler(labels),
        transform=add_noise,
        arrays="torch",
        seed=0,
        workers=workers,
        thread_safe=True,  # add_noise keeps no state, so it may run on every worker
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.to(str(device)).parameters(), 0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)

    batches = (batch for _ in range(loader.epoch, EPOCHS) for batch in loader)
    for step, (x, y) in enumerate(batches, 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if step == steps:
            break
    torch.save({name: part.state_dict() for name, part in parts.items()}, path)

    guesses = model(torch.from_numpy(images).to(str(device))).argmax(1).cpu().numpy()
    state = loader.state_dict()
    print(f"Epoch {state['epoch']}, batch {state['batch']}: {(guesses == labels).mean():.1%} right")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the checkpoint, which is resumed if it exists")
    parser.add_argument("--steps", type=int, help="stop after so many")
    parser.add_argument("--workers", type=int, default=2)
    train(**vars(parser.parse_args()))
