"""Lightning, Accelerate and Hugging Face's `Trainer`, and the samples that each epoch and rank got.

Each runs in a process of its own, because these libraries change the process that they are in.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from devicestack import DeviceLoader
from support import environment, installed

PROGRAM = Path(__file__).with_name("trainers_program.py")


def run(name, folder, *needs):
    list(map(installed, needs))
    variables = environment(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1, OMP_NUM_THREADS=1)
    command = [sys.executable, PROGRAM, name]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def epochs(count=3, **options):
    """What a loop of one's own gets. The program's transform adds 100 to each sample."""
    loader = DeviceLoader(range(100, 116), batch_size=2, shuffle=True, seed=0, **options)
    return [batch.tolist() for _ in range(count) for batch in loader]


IN_ORDER = [[n, n + 1] for n in range(100, 116, 2)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(
        "alone", tmp_path_factory.mktemp("alone"), "lightning", "transformers", "accelerate"
    )[0]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run("ranks", tmp_path_factory.mktemp("ranks"), "lightning", "transformers", "accelerate")


def test_lightning_trains_validates_and_predicts(alone):
    assert alone["lightning"] == {"train": epochs(), "validation": IN_ORDER * 4}
    assert alone["lightning predicts"] == IN_ORDER
    assert alone["lightning reloads"]["train"] == epochs()
    assert alone["lightning on a virtual GPU"] == {"train": epochs(1), "devices": ["cuda:0"]}


@pytest.mark.parametrize("step", [5, 8, 11])
def test_lightning_resumes(alone, step):
    assert alone[f"lightning from step {step}"]["train"] == epochs()[step:]


def test_lightning_resumes_after_an_epoch(alone):
    assert alone["lightning from epoch 1"]["train"] == epochs()[8:]


@pytest.mark.parametrize(
    "kind",
    ["threads", "processes", "__getitems__", "__getitems__ that stacks", "iterable", "skipping"],
)
def test_accelerate_skips_batches_and_loses_nothing(alone, kind):
    whole, rest, following = alone[f"accelerate, {kind}"]
    assert (len(rest) > 0, whole[3:]) == (True, rest + following)


def test_accelerate_restores_a_registered_loader(alone):
    assert alone["accelerate's checkpoint"] == epochs(1)[3:]


@pytest.mark.parametrize("kind", ["IterableDataset", "no seed"])
def test_what_accelerate_cannot_carry_over_names_load_state_dict(alone, kind):
    assert "load_state_dict" in alone[f"accelerate, {kind}"]


def test_trainer_trains_evaluates_and_resumes(alone):
    assert alone["trainer"] == {"train": epochs(), "validation": IN_ORDER}
    for step in (8, 12):
        assert alone[f"trainer from step {step}"]["train"] == epochs()[step:]


@pytest.mark.parametrize("rank", [0, 1])
def test_each_rank_gets_its_own_half(ranks, rank):
    got, own = ranks[rank], epochs(shard=(rank, 2))
    assert got["lightning"]["train"] == got["trainer"]["train"] == got["accelerate"] == own
    assert got["lightning from step 6"]["train"] == got["trainer from step 6"]["train"] == own[6:]
    assert got["lightning, limited"]["train"] == own[0:2] + own[4:6] + own[8:10]
    whole, resumed = got["lightning, a sampler"]
    assert (len(whole), resumed) == (12, whole[6:])


def test_ranks_that_all_read_everything_are_warned_once(ranks):
    streamed = [n for got in ranks for n in got["a stream that splits itself"]]
    assert sorted(streamed) == list(range(400))
    for got in ranks:
        (warning,) = got["warnings"]
        assert "every rank reads everything. Pass shard='auto'" in warning
