"""What `test_trainers.py` runs. Each rank writes the batches that it got to `rankN.json`."""

import itertools
import json
import os
import random
import socket
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

import devicestack as ds


class Samples:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index


def transform(index):
    return {"x": index + 100}


def make(source=None, **options):
    usual = {"batch_size": 2, "shuffle": True, "seed": 0, "transform": transform, "arrays": "torch"}
    return ds.DeviceLoader(source or Samples(), **usual | options)


def listed(batches):
    return [batch["x"].tolist() for batch in batches]


class Recording:
    def record(self, name, x):
        self.seen.setdefault(name, []).append(x.tolist())
        return (self.weight * x).mean()


class Lit(Recording, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}

    def training_step(self, batch):
        if batch["x"].is_cuda:
            self.seen["devices"] = [str(batch["x"].device)]
        return self.record("train", batch["x"])

    def validation_step(self, batch):
        self.record("validation", batch["x"])

    def predict_step(self, batch):
        return batch["x"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

    def train_dataloader(self):
        return make()


def lit_trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    quiet["enable_checkpointing"] = "callbacks" in options
    usual = {"max_epochs": 3, "accelerator": "cpu", "num_sanity_val_steps": 0}
    return lightning.Trainer(**quiet | usual | options)


def fit(loader, validation=None, resume=None, **options):
    lit_trainer(**options).fit(model := Lit(), loader, validation, ckpt_path=resume)
    return model.seen


def saving(folder, **when):
    name = "{step}" if when else "{epoch}"
    return lightning.pytorch.callbacks.ModelCheckpoint(folder, name, save_top_k=-1, **when)


class Model(Recording, torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}

    def forward(self, x):
        return {"loss": self.record("train" if self.training else "validation", x), "x": x}


def train(resume=None, save_steps=4, **options):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return make(**options)

        def get_eval_dataloader(self, eval_dataset=None):
            return make(shuffle=False, **options)

    arguments = transformers.TrainingArguments(
        "resumed" if resume else "trainer",
        num_train_epochs=3,
        save_steps=save_steps,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model := Model(), arguments, eval_dataset=Samples())
    trainer.train(resume and f"trainer/checkpoint-{resume}")
    trainer.evaluate()
    return model.seen


def lightning_alone(got):
    model, validation = Lit(), make(shuffle=False)
    trainer = lit_trainer(callbacks=[saving("steps", every_n_train_steps=1), saving("epochs")])
    trainer.fit(model, make(processes="fork"), validation)
    trainer.validate(model, validation, verbose=False)
    got["lightning"], got["lightning predicts"] = model.seen, trainer.predict(model, validation)
    got["lightning reloads"] = fit(None, reload_dataloaders_every_n_epochs=1)
    for step in (5, 8, 11):
        got[f"lightning from step {step}"] = fit(make(), resume=f"steps/step={step}.ckpt")
    got["lightning from epoch 1"] = fit(make(), resume="epochs/epoch=0.ckpt")


class Batched(Samples):
    def __getitems__(self, indices):
        return indices


class Stacking(Samples):
    def __getitems__(self, indices):
        return torch.stack([torch.tensor(index) for index in indices])


class Stream:
    def __iter__(self):
        return iter(range(16))


class TorchStream(Stream, torch.utils.data.IterableDataset):
    pass


def accelerate_alone(got):
    accelerator = accelerate.Accelerator(cpu=True)
    kinds = {
        "threads": {"transform": lambda n: {"x": n + ds.sample_rng().random()}},
        "processes": {"transform": lambda n: {"x": n + random.random()}, "processes": "fork"},
        "__getitems__": {"source": Batched()},
        "__getitems__ that stacks": {"source": Stacking()},
        "iterable": {"source": Stream()},
        "skipping": {
            "transform": lambda n: {"x": n // (n not in (2, 3))},
            "shuffle": False,
            "on_error": lambda *_: None,
        },
    }
    for name, options in kinds.items():
        whole, loader = make(**options), accelerator.prepare(make(**options))
        whole.set_epoch(1), loader.set_epoch(1)
        rest = listed(accelerator.skip_first_batches(loader, 3))
        got[f"accelerate, {name}"] = listed(whole) + listed(whole), rest, listed(loader)
    for name, options in {
        "IterableDataset": {"source": TorchStream()},
        "no seed": {"seed": None},
    }.items():
        try:
            listed(accelerator.skip_first_batches(make(**options), 3))
        except (TypeError, ValueError) as error:
            got[f"accelerate, {name}"] = str(error)
    accelerator.register_for_checkpointing(loader := make())
    listed(itertools.islice(loader, 3))
    accelerator.save_state("accelerate")
    listed(loader)
    accelerator.load_state("accelerate")
    got["accelerate's checkpoint"] = listed(loader)


def alone():
    got = {}
    lightning_alone(got)
    accelerate_alone(got)
    got["trainer"] = train()
    for step in (8, 12):
        got[f"trainer from step {step}"] = train(step)
    with ds.testing.virtual_gpus(1, libraries=["torch"]):
        got["lightning on a virtual GPU"] = fit(make(device=0), accelerator="gpu", max_epochs=1)
    Path("rank0.json").write_text(json.dumps(got))


def one_rank(rank, port):
    # This loader is built and measured before anything says that there are two ranks.
    got, early = {}, make(shard="auto")
    assert len(early) == 8
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    ddp = {"devices": 2, "strategy": "ddp"}

    def sampled():
        sampler = torch.utils.data.DistributedSampler(Samples(), 2, rank)
        return make(sampler=sampler, shuffle=False)

    with warnings.catch_warnings(record=True, action="always") as caught:
        got["lightning"] = fit(early, callbacks=[saving("steps", every_n_train_steps=6)], **ddp)
        got["lightning from step 6"] = fit(make(shard="auto"), resume="steps/step=6.ckpt", **ddp)
        got["lightning, limited"] = fit(make(shard="auto"), limit_train_batches=2, **ddp)
        whole = fit(sampled(), callbacks=[saving("sampled", every_n_train_steps=6)], **ddp)
        resumed = fit(sampled(), resume="sampled/step=6.ckpt", **ddp)
        got["lightning, a sampler"] = whole["train"], resumed["train"]
        got["a stream that splits itself"] = list(ds.DeviceLoader(iter(range(rank, 400, 2))))
        fit(make(), **ddp), fit(make(shard=(0, 1), seed=None), **ddp)
        loader = accelerate.Accelerator(cpu=True).prepare(make(shard="auto"))
        got["accelerate"] = listed(batch for _ in range(3) for batch in loader)
        got["trainer"] = train(save_steps=6, shard="auto")
        got["trainer from step 6"] = train(6, shard="auto")
    got["warnings"] = [str(x.message) for x in caught if issubclass(x.category, RuntimeWarning)]
    Path(f"rank{rank}.json").write_text(json.dumps(got))
    torch.distributed.destroy_process_group()


def ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(one_rank, (port,), 2, start_method="fork")


if __name__ == "__main__":
    {"alone": alone, "ranks": ranks}[sys.argv[1]]()
