"""Train on image-sized batches, stop in mid-epoch, and resume. It uses a GPU if there is one."""

import numpy
from tqdm import tqdm

import devicestack as ds

SHAPE = (3, 224, 224)


class Images:
    """Made-up images: those of class 1 are a little brighter."""

    def __len__(self):
        return 256

    def __getitem__(self, index):
        label = index % 2
        image = numpy.random.default_rng(index).random(SHAPE, "f") - 0.55 + 0.1 * label
        return {"image": image, "label": numpy.float32(label)}


def augment(item):
    flip = ds.sample_rng().random() < 0.5  # the same choice on resuming, with any workers
    return {**item, "image": item["image"][:, :, ::-1]} if flip else item


def train(checkpoint, epochs=2, stop_at=None):
    """Runs from the checkpoint, which it keeps up to date, to the end or to `stop_at`."""
    loader = ds.DeviceLoader(Images(), batch_size=32, transform=augment, shuffle=True, seed=0)
    for epoch in range(checkpoint["epoch"], epochs):
        loader.set_epoch(epoch, start=checkpoint["batch"])
        with tqdm(loader, desc=f"epoch {epoch}", initial=checkpoint["batch"]) as bar:
            for batch in bar:
                x = batch["image"].reshape(len(batch["label"]), -1)
                error = 1 / (1 + ds.xp.exp(-x @ checkpoint["weight"])) - batch["label"]
                checkpoint["weight"] -= 1e-3 * error @ x / len(x)
                checkpoint["batch"] += 1
                bar.set_postfix(error=float(abs(error).mean()), refresh=False)
                if (epoch, checkpoint["batch"]) == stop_at:
                    return checkpoint
        checkpoint.update(epoch=epoch + 1, batch=0)
        print(loader.stats)  # it says whether loading keeps up
    return checkpoint


def start():
    return {"epoch": 0, "batch": 0, "weight": ds.xp.zeros(numpy.prod(SHAPE), "f")}


if __name__ == "__main__":
    with ds.device("auto"):
        saved = train(start(), stop_at=(0, 3))
        print(f"Stopped after batch {saved['batch']} of epoch {saved['epoch']}. Resuming.")
        train(saved)
