"""Every batch, every error and every later random draw is that of PyTorch's own loader."""

import random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

SAMPLES = "wide labelled tagged drawn nested arrays promoted ragged failing worker_facts".split()


@st.composite
def cases(draw):
    workers, is_stream = draw(st.sampled_from([0, 1, 2, 2, 3])), draw(st.booleans())
    orders = [None] if is_stream else [None, "shuffle", "generator", "weighted", "batch_sampler"]
    options = {"batch_size": draw(st.sampled_from([None, 1, 3, 4])), "num_workers": workers}
    options |= {"pin_memory": draw(st.booleans())}
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
    if workers:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["in_order"] = workers > 1 or draw(st.booleans())
    return {
        "sample": draw(st.sampled_from(SAMPLES)),
        "count": draw(st.integers(1, 14)),
        "is_stream": is_stream,
        "order": draw(st.sampled_from(orders)),
        "collate": draw(st.sampled_from([None, None, "wrapped_default", "views", "unusual"])),
        "first_epoch": draw(st.sampled_from([1, 99])),  # how many batches are taken from it
        "options": options,
    }


class DrawingBatches:
    """It draws from the global generator as it advances, between the loop's own draws."""

    def __init__(self, torch, count):
        self.torch, self.count = torch, count

    def __iter__(self):
        for _ in range(6):
            yield self.torch.randint(self.count, (2,)).tolist()


def build(kind, torch, data, case):
    options, order, count = dict(case["options"]), case["order"], case["count"]
    if order in ("shuffle", "generator"):
        options["shuffle"] = True
    if order == "generator":
        options["generator"] = torch.Generator().manual_seed(3)
    if order == "weighted":
        options["sampler"] = torch.utils.data.WeightedRandomSampler(range(1, count + 1), 7)
    if order == "batch_sampler":
        options |= {"batch_size": 1, "drop_last": False}
        options["batch_sampler"] = DrawingBatches(torch, count)
    if case["collate"] and (options["batch_size"] or case["collate"] != "wrapped_default"):
        options["collate_fn"] = getattr(data, case["collate"])
    dataset = (data.Stream if case["is_stream"] else data.Made)(
        getattr(data, case["sample"]), count
    )
    return kind(dataset, worker_init_fn=data.note_start, **options)


def history(kind, torch, data, case):
    torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
    loader, events, kept = build(kind, torch, data, case), [], []
    iterators = []
    for most in (case["first_epoch"], 99):
        iterators.append(running := iter(loader))
        for _ in range(most):
            try:
                kept.append(next(running))
            except StopIteration:
                break
            except Exception as error:
                events.append((type(error), str(error).strip().splitlines()[-1]))
            events.append((len(kept), torch.rand(1).item(), random.random(), numpy.random.rand()))
    for running in iterators if loader.num_workers else ():
        running._shutdown_workers()  # an error leaves it to the collector, where this takes seconds
    return events, [data.described(batch) for batch in kept]  # last, so that a refill would show


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, of sparse and read-only arrays
@settings(max_examples=100)
@given(case=cases())
def test_any_dataset_collate_and_arguments(torch, data, DataLoader, case):
    theirs = history(torch.utils.data.DataLoader, torch, data, case)
    assert history(DataLoader, torch, data, case) == theirs


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked(torch, data, DataLoader, method):
    options = {"batch_size": 2, "num_workers": 1, "persistent_workers": True}
    case = {"sample": "drawn", "count": 9, "is_stream": False, "order": "shuffle", "collate": None}
    case |= {"first_epoch": 1, "options": options | {"multiprocessing_context": method}}
    theirs = history(torch.utils.data.DataLoader, torch, data, case)
    assert history(DataLoader, torch, data, case) == theirs


def test_batches_out_of_order(torch, data, DataLoader):
    """The first sample waits until the loop has had a later one."""
    later_came = torch.multiprocessing.get_context("fork").Event()
    dataset = data.Made(lambda n: data.wide(n) if n or later_came.wait(60) else None, 8)
    options = {"num_workers": 2, "in_order": False, "multiprocessing_context": "fork"}
    found = [later_came.set() or batch for batch in DataLoader(dataset, **options)]
    found = [set(batch.ravel().tolist()) for batch in found]
    assert (found[0], sorted(found, key=min)) == ({1}, [{n} for n in range(8)])


def test_functions_that_the_program_has_registered_are_used(torch, data, DataLoader, monkeypatch):
    functions = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(functions, torch.Tensor, lambda samples, **_: torch.cat(samples))
    monkeypatch.setitem(functions, int, lambda samples, **_: sum(samples))
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    ((x, y),) = DataLoader(data.Made(data.labelled, 3), 3, **options)
    assert (x.shape, y) == ((3 * data.WIDE,), 3)


def test_large_tensor_of_the_datasets_is_not_copied_for_each_batch(torch, data, DataLoader):
    table, constant = torch.arange(20.0 * data.WIDE).view(20, -1), data.wide(7)
    dataset = data.Made(lambda n: (table[n], constant), 20)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    rows, constants = zip(*DataLoader(dataset, **options), strict=True)
    assert torch.stack(rows).equal(table) and all(map(constant.equal, constants))
    assert len({each.untyped_storage().data_ptr() for each in rows}) == 1
    assert len({each.data_ptr() for each in constants}) <= 2


def test_version_that_lacks_a_private_name_takes_pytorchs_own_way(data, DataLoader, monkeypatch):
    monkeypatch.setattr("devicestack.torch._private_api.IS_KNOWN", False)
    (batch,) = DataLoader(data.Made(data.wide, 2), 2, num_workers=1)
    assert (batch.is_shared(), batch[:, 0].tolist()) == (True, [0, 1])
