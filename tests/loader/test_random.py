"""Augmentations that draw from the global generators."""

import itertools
import random
import threading
from random import random as imported_early

import numpy
import pytest
from numpy.random import rand

import devicestack as ds
from devicestack import DeviceLoader, LoaderWarning
from support import WAIT, need


def python_and_numpy(item, held=random.uniform):
    draws = random.random(), imported_early(), random.gauss(0, 1), held(0, 1)
    return item, *draws, numpy.random.normal(), rand(), numpy.random.sample()


def pytorch(item):
    torch = need("torch")
    tensors = [
        *(torch.rand(1), torch.randn_like(torch.ones(1)), torch.empty(1).uniform_()),
        *(torch.randint(2**40, ()), torch.normal(0.0, 1.0, (1,)), torch.randperm(999)[:9].prod()),
        torch.nn.functional.dropout(torch.arange(999.0) ** 3).double().sum(),
        torch.distributions.Beta(2.0, 2.0).sample(),
    ]
    return item, *(each.item() for each in tensors)


def states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2:]


@pytest.mark.parametrize("source", [range(12), set(range(12))], ids=type)
@pytest.mark.parametrize("augment", [python_and_numpy, pytorch])
def test_unchanged_augmentations_repeat(augment, source):
    def make(workers, seed=0):
        options = {"transform": augment, "isolate_random": True, "shuffle": True}
        return DeviceLoader(source, workers=workers, seed=seed, **options)

    augment(0)
    before, loader = states(), make(3)
    first, second = list(loader), list(loader)
    assert list(make(0)) == first != list(make(1, seed=1))
    draws = [draw for _, *each in first + second for draw in each]
    assert len(set(draws)) == len(draws)
    resumed = make(2)
    resumed.set_epoch(1, start=5)
    assert list(resumed) == second[5:]
    assert states() == before


@pytest.mark.parametrize("workers", [0, 2])
def test_seeding_in_a_sample_works_and_leaves_the_programs_generators_alone(workers):
    torch = need("torch")

    def seeded(item):
        random.seed(item), numpy.random.seed(item), torch.manual_seed(numpy.int64(item))
        with torch.random.fork_rng(devices=[]):
            torch.rand(1)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    expected = list(map(seeded, range(6)))
    before = states(), torch.get_rng_state().tolist()
    options = {"transform": seeded, "isolate_random": True, "workers": workers}
    assert list(DeviceLoader(range(6), **options)) == expected
    assert (states(), torch.get_rng_state().tolist()) == before


def test_program_draws_its_own_numbers_during_a_pass_and_nothing_stays_replaced():
    originals, inside, go_on = (random.random, rand), threading.Event(), threading.Event()

    def pause(item):
        random.random()
        if item == 1:
            inside.set()
            assert go_on.wait(WAIT)

    random.seed(5)
    running = iter(DeviceLoader(range(3), transform=pause, isolate_random=True))
    next(running)
    assert inside.wait(WAIT)
    assert random.random() == random.Random(5).random()
    go_on.set()
    list(running)
    for thread in threading.enumerate():
        if thread.name.startswith("devicestack-loader"):
            thread.join(WAIT)
    assert (random.random, rand) == originals


def test_samplers_iterables_and_collate_are_isolated_too():
    class Shuffling:
        def __iter__(self):
            return iter(random.sample(range(20), 20))

    def seeding():
        random.seed(1)
        return (yield from (random.random() for _ in range(3)))

    def load(source, **options):
        return list(DeviceLoader(source, isolate_random=True, **options))

    options = {"batch_size": 4, "collate": lambda items: [*items, random.random()], "seed": 0}
    assert load(Shuffling(), **options) == load(Shuffling(), workers=0, **options)
    options["sampler"] = Shuffling()
    assert load(range(20), **options) == load(range(20), workers=0, **options)
    own = random.Random(1)
    assert load(seeding()) == [own.random() for _ in range(3)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("name", "draw"),
    [("random", random.random), ("numpy.random", rand), ("torch", lambda: need("torch").rand(1))],
)
def test_seeded_loader_warns_of_a_global_generator(name, draw, workers):
    draw()
    options = {"transform": lambda _: float(draw()), "workers": workers}
    loader = DeviceLoader(range(4), seed=0, **options)
    with pytest.warns(LoaderWarning, match=f"of {name}\\..*isolate_random=True") as caught:
        list(itertools.chain(loader, loader))
    assert [each.filename for each in caught] == [__file__]
    list(DeviceLoader(range(4), **options))
    list(DeviceLoader(range(4), seed=0, transform=lambda _: ds.sample_rng().random()))


def test_draw_that_cannot_be_isolated_warns():
    held = rand.__self__
    loader = DeviceLoader([0], transform=lambda _: held.rand(), seed=0, isolate_random=True)
    with pytest.warns(LoaderWarning, match="cannot reach.*sample_rng"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_sample_that_a_sampler_repeats_is_augmented_anew(workers):
    def make(indices):
        options = {"seed": 0, "isolate_random": True, "batch_size": 2, "workers": workers}
        return DeviceLoader(range(2), sampler=indices, transform=lambda _: rand(), **options)

    draws = numpy.concatenate(list(make([0, 0, 1, 0, 1, 0]))).tolist()
    assert len(set(draws)) == 6
    assert next(iter(make([1, 0]))).tolist() == [draws[2], draws[0]]
    resumed = make([0, 0, 1, 0, 1, 0])
    resumed.set_epoch(0, start=2)
    assert next(iter(resumed)).tolist() == draws[4:]
