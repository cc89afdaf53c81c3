import copy
import enum
import gc
import pickle
import pickletools
import tracemalloc
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from devicestack import DeviceSpec

GPU_1 = [1, numpy.int64(1), numpy.uint8(1), enum.IntEnum("Id", "ONE").ONE, "1", "cuda:1", "gpu:1"]
GPU_1 += ["/gpu:1", "/device:GPU:1", "@cupy:1", "  CUDA : 1\n", numpy.str_("cuda:1"), ds.gpu(1)]
GPU_1 += ["/job:localhost/replica:0/task:0/device:GPU:1", DeviceSpec(type="cuda", index=1)]
CPU = [-1, -7, numpy.int8(-1), "-1", "cpu", "CPU", "cpu:0", "cpu:3", "/device:CPU:0", "@numpy"]
INVALID = ["", " ", "cuda:", "cuda:-1", "cuda:0,1", "cuda:2 cuda:3", "cuda:1_0", "cdua:0", "+1"]
INVALID += ["cuda:1.0", "cuda:\u0661", "cuda:0:1", "/gpu:0/gpu:1", "/", "-0", " " * 1024 + "0"]


@pytest.mark.parametrize("specifier", GPU_1, ids=repr)
def test_spellings_of_a_gpu(specifier):
    assert ds.as_device(specifier) == ds.gpu(1)
    assert ds.as_device(DeviceSpec.parse(specifier)) == ds.gpu(1)


@pytest.mark.parametrize("specifier", CPU, ids=repr)
def test_spellings_of_the_cpu(specifier):
    assert ds.as_device(specifier) is ds.DummyDevice
    with ds.device(specifier) as entered:
        assert entered is ds.DummyDevice


@pytest.mark.parametrize("text", INVALID, ids=lambda text: repr(text[:20]))
def test_bad_text_is_refused_at_the_call_with_the_valid_forms(text):
    with pytest.raises(ds.InvalidDeviceError, match="Valid forms include 0, 'cuda:0'") as caught:
        ds.device(text)
    assert repr(text)[:40] in str(caught.value)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("text", "meant"), [("cdua:0", "cuda:0"), ("gpu1", "gpu:1"), ("cpuu", "cpu")]
)
def test_near_miss_is_suggested(text, meant):
    with pytest.raises(ds.InvalidDeviceError, match=f"Did you mean '{meant}'"):
        ds.as_device(text)


@pytest.mark.parametrize(
    "value", [True, False, numpy.True_, 1.0, b"0", [0], (0,), numpy.array(1), numpy.zeros(2), len]
)
def test_other_types_are_refused_even_after_an_equal_value_was_cached(value):
    assert (ds.as_device(0).id, ds.as_device(1).id) == (0, 1)
    with pytest.raises(TypeError, match="is not a device"):
        ds.device(value)


@pytest.mark.parametrize("text", ["mps", "tpu:0", "cnml:0", "/device:TPU:0"])
def test_known_kind_without_backend(text):
    with pytest.raises(ds.DeviceUnavailableError, match="no backend"):
        ds.device(text)


@pytest.mark.parametrize("text", ["/job:ps/cpu:0", "/replica:1/gpu:0", "/task:2"])
def test_another_process_is_refused(text):
    with pytest.raises(ds.DeviceUnavailableError, match="another process"):
        ds.device(text)


def test_raw_device_objects(gpus):
    assert ds.as_device(ds.gpu(gpus[2]).create_context()) == ds.gpu(gpus[2])


def test_jax_gpu_is_named_by_its_local_ordinal():
    assert ds.as_device(SimpleNamespace(platform="gpu", id=9, local_hardware_id=1)) == ds.gpu(1)
    with pytest.raises(ds.DeviceUnavailableError, match="another process"):
        ds.as_device(SimpleNamespace(platform="gpu", id=9, local_hardware_id=None))


def test_cuda_means_the_nearest_gpu_anew_at_each_entry(gpus):
    scope = ds.device("cuda")
    gpus.set_raw(gpus[3])
    with scope as found:
        assert found.id == gpus[3]
    ds.set_default_device(gpus[2])
    assert ds.as_device("gpu").id == gpus[2]
    with ds.device(gpus[1]), ds.device("cpu"), scope as found:
        assert found.id == gpus.landed() == ds.as_device("/device:GPU:*").id == gpus[1]


def test_auto_respects_a_choice_of_the_cpu(gpus):
    assert ds.as_device("auto") == ds.gpu(0)
    with ds.device("cpu"):
        assert ds.as_device("auto") is ds.DummyDevice
    ds.set_default_device(-1)
    assert ds.as_device(" AUTO ") is ds.DummyDevice


def test_auto_falls_back_to_the_cpu_and_cuda_does_not():
    with ds.testing.virtual_gpus(0):
        assert ds.as_device("auto") is ds.DummyDevice
        with pytest.raises(ds.DeviceUnavailableError):
            ds.as_device("cuda")


def test_device_is_an_immutable_value():
    device = ds.gpu(1000)
    assert (device.type, device.id, int(device), str(device)) == ("cuda", 1000, 1000, "cuda:1000")
    assert (ds.cpu().type, int(ds.cpu()), str(ds.cpu())) == ("cpu", -1, "cpu")
    assert len({device, ds.gpu(1000), ds.gpu(), ds.cpu()}) == 3
    assert device != 1000
    assert copy.deepcopy(ds.cpu()) is pickle.loads(pickle.dumps(ds.cpu())) is ds.DummyDevice
    with pytest.raises(AttributeError):
        device.id = 2
    with pytest.raises(TypeError, match="as_device"):
        ds.Device("cuda", 0)
    with pytest.raises(ds.InvalidDeviceError, match="cpu"):
        ds.gpu(-1)
    with pytest.raises(TypeError):
        ds.gpu(True)


# Users keep such bytes. Every later release must read them.
STORED = [
    (b"cdevicestack\ngpu\n(I3\ntR.", ds.gpu(3)),
    (b"cdevicestack\ncpu\n(tR.", ds.cpu()),
    (b"cdevicestack\nDeviceSpec\n(Vps\nNI1\nVGPU\nI2\ntR.", DeviceSpec("ps", None, 1, "GPU", 2)),
]


@pytest.mark.parametrize(("stored", "value"), STORED)
def test_pickles_use_public_names(stored, value):
    assert pickle.loads(stored) == value
    assert pickletools.optimize(pickle.dumps(value, 0)) == stored


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        (ds.InvalidDeviceError, ValueError),
        (ds.DeviceMismatchError, ValueError),
        (ds.DeviceUnavailableError, RuntimeError),
        (ds.DeviceError, Exception),
    ],
)
def test_errors_pickle_through_public_names(kind, base):
    stored = pickle.dumps(kind("why"), 0)
    assert f"cdevicestack\n{kind.__name__}\n".encode() in stored  # Dask may wrap it, for tblib
    error = pickle.loads(stored)
    assert isinstance(error, base)
    assert isinstance(error, ds.DeviceError)
    assert (type(error), str(error)) == (kind, "why")


@pytest.mark.parametrize(
    ("outer", "inner", "merged"),
    [
        ("/job:ps/gpu:1", "/task:2", "/job:ps/task:2/device:GPU:1"),
        ("/gpu:1", "cuda", "/device:GPU:1"),
        ("/gpu:1", "cpu", "/device:CPU:*"),
        ("/task:3/gpu:1", "/task:0/gpu:0", "/task:0/device:GPU:0"),
    ],
)
def test_merge(outer, inner, merged):
    assert str(DeviceSpec.parse(outer).merge(DeviceSpec.parse(inner))) == merged


def test_canonicalize():
    assert str(DeviceSpec().canonicalize()) == "/job:localhost/replica:0/task:0/device:CPU:0"
    full = DeviceSpec(type="gpu").canonicalize("/job:w/task:1/cpu:3")
    assert full == DeviceSpec("w", 0, 1, "GPU", 0)


@pytest.mark.parametrize("field", [{"index": -1}, {"type": "cdua"}, {"job": "a/b"}, {"task": "1"}])
def test_bad_spec_field_is_named(field):
    with pytest.raises((TypeError, ds.InvalidDeviceError), match=next(iter(field))):
        DeviceSpec(**field)


WORDS = "cuda gpu CPU device job replica task / : * 0 17 - _ , @cupy tpu x".split(" ")


@settings(max_examples=1500)
@given(st.text() | st.lists(st.sampled_from([*WORDS, " "]), max_size=9).map("".join))
def test_any_text_round_trips_or_raises_our_error(text):
    with ds.testing.virtual_gpus(1):
        for parse in (DeviceSpec.parse, ds.as_device):
            try:
                value = parse(text)
            except ds.DeviceError:
                continue
            assert parse(str(value)) == value


NUMBER = st.none() | st.integers(0, 99)


@given(st.sampled_from([None, "ps"]), NUMBER, NUMBER, st.sampled_from([None, "cpu", "GPU"]), NUMBER)
def test_any_spec_round_trips(job, replica, task, kind, index):
    spec = DeviceSpec(job, replica, task, kind, index)
    assert DeviceSpec.parse(str(spec)) == spec


def test_cache_of_spellings_is_bounded():
    tracemalloc.start()
    try:
        for index in range(20_000):
            ds.as_device(f"cuda:{index}")
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 500_000
    finally:
        tracemalloc.stop()
