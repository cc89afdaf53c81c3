"""`on_error`."""

import itertools

import numpy
import pytest

from devicestack import DeviceLoader
from support import need

BAD = {1, 4, 5, 6, 7, 11}


def checked(index):
    if index in BAD:
        raise OSError(f"bad {index}")
    return index


class Failing:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return checked(index)


class FailingTogether(Failing):
    def __getitems__(self, indices):
        return list(map(checked, indices))


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    "where", [{"workers": 0}, {}, {"thread_safe": True}, {"processes": "fork"}], ids=str
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"source": Failing()},
        lambda: {"source": FailingTogether()},
        lambda: {"source": numpy.arange(12), "transform": checked},
        lambda: {"source": (n for n in range(12)), "transform": checked},
    ],
)
def test_bad_samples_are_logged_and_left_out(make, where, caplog):
    loader = DeviceLoader(**make(), batch_size=4, on_error=" Skip", **where)
    assert lists(loader) == [[0, 2, 3], [8, 9, 10]]
    assert (loader.stats.skipped, loader.stats.batches) == (sorted(BAD), 2)
    assert caplog.messages == [f"Skipped sample {n}: OSError: bad {n}" for n in sorted(BAD)]


def test_function_skips_by_returning_and_stops_by_raising():
    def tolerate(position, error):
        seen.append((position, str(error)))
        if position == 5:
            raise KeyError

    seen, batches = [], []
    with pytest.raises(KeyError):
        batches.extend(DeviceLoader(Failing(), on_error=tolerate))
    assert (batches, seen) == ([0, 2, 3], [(n, f"bad {n}") for n in (1, 4, 5)])


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_100_failures_in_a_row_raise(batch_size):
    def load(every):
        options = {"transform": lambda n: 1 // (n % every == 0), "batch_size": batch_size}
        return sum(map(len, DeviceLoader(range(300), on_error=lambda *_: None, **options)))

    assert load(every=100) == 3
    with pytest.raises(ZeroDivisionError, match=r"(?s)sample 100 .*100 samples in a row"):
        load(every=101)


def test_shards_that_must_stay_equally_long_cannot_omit_a_batch():
    options = {"batch_size": 2, "shard": (0, 2), "on_error": "skip"}
    assert lists(DeviceLoader(Failing(), **options)) == [[0, 2], [8, 10]]
    with pytest.raises(RuntimeError, match="Every sample of batch 1"):
        list(DeviceLoader(Failing(), uneven="pad", **options))
    sampler = need("torch").utils.data.DistributedSampler(Failing(), 2, 0, shuffle=False)
    with pytest.raises(RuntimeError, match="Every sample of batch 1"):
        list(DeviceLoader(Failing(), sampler=sampler, batch_size=2, on_error="skip"))


def test_what_cannot_be_skipped_is_raised():
    def interrupt(_):
        raise KeyboardInterrupt

    # `map` could go on after its function's error, but not after the generator's.
    for source in (map(checked, range(12)), map(int, (checked(n) for n in range(12)))):
        with pytest.raises(OSError, match="cannot skip an iterator's own error"):
            list(DeviceLoader(source, on_error="skip"))
    with pytest.raises(OSError, match="collating"):
        list(DeviceLoader(range(12), collate=checked, on_error="skip"))
    with pytest.raises(KeyboardInterrupt):
        list(DeviceLoader(range(12), transform=interrupt, on_error="skip"))


def test_resuming_and_splitting_after_skips():
    first, second = (DeviceLoader(Failing(), batch_size=2, on_error="skip") for _ in "ab")
    assert lists(itertools.islice(first, 3)) == [[0], [2, 3], [8, 9]]
    second.load_state_dict(first.state_dict())
    assert lists(second) == [[10]]
    steps = DeviceLoader(Failing(), batch_size=6, devices="cpu cpu", on_error="skip")
    assert list(map(lists, steps)) == [[[0, 2], [3]], [[8, 9], [10]]]
