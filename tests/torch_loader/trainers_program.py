"""What `test_trainers.py` runs. Each rank works with both loaders, and writes what it saw."""

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

import devicestack as ds
from devicestack.torch import DataLoader

LOADERS = {"theirs": torch.utils.data.DataLoader, "ours": DataLoader}


class Samples:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"x": torch.rand(8192), "n": index}


def make(kind, **options):
    return kind(Samples(), 2, num_workers=1, multiprocessing_context="fork", **options)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x, n):
        self.seen.append([n.tolist(), x.sum().item()])
        return {"loss": (self.weight * torch.dropout(x, 0.5, self.training)).mean(), "n": n}

    def result(self):
        return {"seen": self.seen, "weight": self.weight.item()}


class Lit(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.model, self.kind, self.loaders = Model(), kind, set()

    def training_step(self, batch):
        self.loaders.add(type(self.trainer.train_dataloader))
        return self.model(**batch)["loss"]

    validation_step = training_step

    def predict_step(self, batch):
        return batch["n"].tolist(), self.trainer.predict_loop.current_batch_indices

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return make(self.kind, shuffle=True, persistent_workers=True)


class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, *args):
        """With a writer, Lightning reports the indices of each batch."""


def lit_trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    usual = {"accelerator": "cpu", "num_sanity_val_steps": 0, "enable_checkpointing": False}
    return lightning.Trainer(**quiet | usual | options)


def with_lightning(kind, options):
    """The training loader comes from a hook, and the others are rebuilt from their attributes."""
    trainer, first, second = lit_trainer(max_epochs=1, **options), Lit(kind), Lit(kind)
    trainer.fit(first)
    trainer.save_checkpoint("lightning.ckpt")
    trainer = lit_trainer(max_epochs=2, callbacks=[Writer()], **options)
    trainer.fit(second, ckpt_path="lightning.ckpt")
    trainer.validate(second, make(kind), verbose=False)
    assert first.loaders == {kind}
    return first.model.result(), second.model.result(), trainer.predict(second, make(kind))


def with_accelerate(kind, _):
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    parts = model, torch.optim.SGD(model.parameters(), 0.1), make(kind, shuffle=True)
    wrapped, optimizer, loader = accelerator.prepare(*parts)
    for batch in (*loader, *accelerator.skip_first_batches(loader, 2)):
        accelerator.backward(wrapped(**batch)["loss"])
        optimizer.step()
    return model.result(), [accelerator.gather_for_metrics(x["n"]).tolist() for x in loader]


def with_trainer(kind, _):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(make(kind, shuffle=True))

        def get_eval_dataloader(self, eval_dataset=None):
            return self.accelerator.prepare(make(kind))

        get_test_dataloader = get_eval_dataloader

    options = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_steps": 4}
    arguments, results = transformers.TrainingArguments(".", num_train_epochs=2, **options), []
    for checkpoint in (None, "checkpoint-4"):
        trainer = Trainer(model := Model(), arguments, eval_dataset=Samples())
        trainer.train(checkpoint)
        results.append(model.result())
    trainer.evaluate()
    return results, trainer.predict(Samples()).predictions[1].tolist()


def compiled(kind, _):
    step = torch.compile(lambda x: (x * 2).sum(), backend="aot_eager", fullgraph=True)
    return [step(batch["x"]).item() for batch in make(kind)]


def compare(rank, runs, **options):
    got = {}
    for name, kind in LOADERS.items():
        Path(name).mkdir(exist_ok=True)
        with contextlib.chdir(name):
            for run in runs:
                torch.manual_seed(0)
                got.setdefault(run.__name__, {})[name] = run(kind, options)
    Path(f"rank{rank}.json").write_text(json.dumps(got))


def alone():
    compare(0, [with_lightning, with_accelerate, with_trainer, compiled])

    class OnGpu(Lit):
        def on_before_batch_transfer(self, batch, _):
            assert batch["x"].device == self.device == torch.device("cuda:1")
            return batch

        def train_dataloader(self):
            return make(DataLoader, device="cuda")

    with ds.testing.virtual_gpus(2, libraries=["torch"]):
        lit_trainer(accelerator="gpu", devices=[1], max_epochs=1).fit(model := OnGpu(None))
    assert len(model.model.seen) == 6


def one_rank(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    compare(rank, [with_lightning, with_accelerate, with_trainer], devices=2, strategy="ddp")
    torch.distributed.destroy_process_group()


def ranks():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(one_rank, (port,), 2, start_method="fork")


if __name__ == "__main__":
    {"alone": alone, "ranks": ranks}[sys.argv[1]]()
