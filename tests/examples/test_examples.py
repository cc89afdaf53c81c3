"""The programs in docs/examples."""

import runpy
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devicestack as ds
from support import ROOT, environment, need, python

EXAMPLES = ROOT / "docs" / "examples"


@pytest.mark.parametrize("ids", [[-1, -1], [0], [0, 1], [0, 1, 2, 3]], ids=str)
def test_framework_ends_with_the_same_weights_on_any_devices(computing_gpus, ids):
    train = runpy.run_path(str(EXAMPLES / "framework.py"))["train"]
    on_cpu, (expected,) = train([ds.cpu()])
    assert on_cpu[-1] < on_cpu[0] / 5
    losses, models = train([id if id < 0 else computing_gpus[id] for id in ids])
    assert_allclose(losses, on_cpu, rtol=1e-9)
    assert len(models) == len(ids)
    for model in models:
        for layer, wanted in zip(model, expected, strict=True):
            assert_allclose(layer.weight, wanted.weight, rtol=1e-9)
            assert_allclose(layer.bias, wanted.bias, rtol=1e-9)


def test_deblurring_gives_one_result_on_every_device(computing_gpus):
    ndimage = need("scipy.ndimage")
    example = runpy.run_path(str(EXAMPLES / "deblur.py"))
    scene, observed = example["photograph"](1.5)
    assert_allclose(observed, ndimage.gaussian_filter(scene, 1.5, mode="wrap"), atol=0.01)
    on_cpu = example["deblur"](observed, 1.5)
    assert (on_cpu - scene).std() < 0.7 * (observed - scene).std()
    for gpu in (computing_gpus[1], computing_gpus[2]):
        with ds.device("cpu"):
            sharp = example["deblur"](ds.to_gpu(observed, gpu), 1.5)
        assert sharp.device.id == gpu
        assert_allclose(ds.to_cpu(sharp), on_cpu, atol=1e-5)


def test_pytorch_training_resumed_in_a_new_process_ends_with_the_same_weights(tmp_path):
    torch, _ = need("torch"), need("sklearn")

    def train(name, *options):
        command = [sys.executable, EXAMPLES / "digits.py", tmp_path / name, *options]
        return subprocess.check_output(command, env=environment(), text=True)

    assert train("resumed", "--steps=70").startswith("Epoch 1, batch 13")
    assert train("resumed", "--workers=0") == (printed := train("whole"))
    assert float(printed.split()[-2].rstrip("%")) > 90
    weights = [torch.load(tmp_path / name)["model"] for name in ("resumed", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_resumed_training_equals_an_unbroken_run(computing_gpus):
    need("tqdm").tqdm.monitor_interval = 0
    example = runpy.run_path(str(EXAMPLES / "train.py"))
    train, start = example["train"], example["start"]
    with ds.device(0):
        runs = train(start(), 1), train(train(start(), 1, stop_at=(0, 3)), 1)
    unbroken, resumed = (ds.to_cpu(each["weight"]) for each in runs)
    assert unbroken.mean() > 0
    assert_array_equal(resumed, unbroken)


@pytest.mark.parametrize(
    ("name", "needs", "words"),
    [
        ("deblur", "scipy", "error fell"),
        ("framework", "numpy", "loss fell"),
        ("train", "tqdm", "limits this epoch"),
    ],
)
def test_example_runs_as_a_program(name, needs, words):
    need(needs)
    script = f"import runpy; runpy.run_path({str(EXAMPLES / name)!r} + '.py', run_name='__main__')"
    assert words in python(script, CUDA_VISIBLE_DEVICES="")
