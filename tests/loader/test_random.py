"""Augmentations that draw from the global generators."""

import itertools
import random
from random import random as imported_early

import numpy
import pytest
from numpy.random import rand

import devicestack as ds
from devicestack import DeviceLoader, LoaderWarning
from support import installed, need, python
from support.loading import Drawing

ISOLATED, PROCESSES = {"isolate_random": True}, {"processes": "fork"}
seeded_ways = pytest.mark.parametrize("way", [ISOLATED, PROCESSES], ids=str)


def python_and_numpy(item, held=random.uniform, generator=rand.__self__):
    draws = random.random(), imported_early(), random.gauss(0, 1), held(0, 1)
    return item, *draws, numpy.random.normal(), rand(), generator.rand()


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
    def make(seed=0, **way):
        return DeviceLoader(source, seed=seed, transform=augment, shuffle=True, **way)

    augment(0)
    before, loader = states(), make(workers=3, **PROCESSES)
    first, second = list(loader), list(loader)
    assert list(make(**ISOLATED)) == first != list(make(seed=1, **ISOLATED))
    assert list(make(workers=0, **PROCESSES)) == first
    draws = [draw for _, *each in first + second for draw in each]
    assert len(set(draws)) == len(draws)
    resumed = make(**PROCESSES)
    resumed.set_epoch(1, start=5)
    assert list(resumed) == second[5:]
    assert states() == before


@seeded_ways
@pytest.mark.parametrize("libraries", [("random", "numpy"), ("random", "numpy", "torch")], ids=len)
def test_draws_are_those_of_release_0_3_0(way, libraries):
    def load(source, **options):
        return list(DeviceLoader(source, seed=5, **way | options))

    def expected(*rows):
        return [row[: len(libraries)] for row in rows]

    def seeding():
        numpy.random.seed(1)
        if "torch" in libraries:
            need("torch").manual_seed(2)
        yield from map(data.__getitem__, range(3))

    data = Drawing(libraries)
    list(map(need, libraries))
    assert load(data) == expected([952, 395, 801], [505, 98, 263], [91, 144, 376])
    options = {"sampler": [2, 2], "batch_size": 2, "collate": lambda items: [*items, data[0]]}
    assert load(data, **options) == [expected([91, 144, 376], [7, 488, 29], [387, 149, 106])]
    # An iterable and a sampler run in this process, where only `isolate_random` seeds them.
    drawing = map(data.__getitem__, range(3))
    assert load(drawing, **ISOLATED) == expected([138, 196, 348], [561, 659, 118], [40, 678, 749])
    assert load(seeding(), **ISOLATED) == expected([138, 37, 848], [561, 235, 487], [40, 908, 301])
    sampler = (data[0][n] for n in range(2))
    assert load(range(1000), sampler=sampler, **ISOLATED) == [906, 398]


@seeded_ways
def test_seeding_in_a_sample_works_and_leaves_the_programs_generators_alone(way):
    torch = need("torch")

    def seeded(item):
        random.seed(item), numpy.random.seed(item), torch.manual_seed(numpy.int64(item))
        with torch.random.fork_rng(devices=[]):
            torch.rand(1)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    expected = list(map(seeded, range(6)))
    before = states(), torch.get_rng_state().tolist()
    assert list(DeviceLoader(range(6), transform=seeded, **way)) == expected
    assert (states(), torch.get_rng_state().tolist()) == before


@seeded_ways
def test_program_draws_its_own_numbers_during_an_epoch_and_nothing_is_replaced(way):
    def functions():
        return [*vars(random).values(), *vars(numpy.random).values(), imported_early, rand]

    def is_untouched(_):
        random.random()
        return all(old is new for old, new in zip(originals, functions(), strict=True))

    originals, own = functions(), random.Random(5)
    random.seed(5)
    for untouched in DeviceLoader(range(3), transform=is_untouched, **way):
        assert (untouched, random.random()) == (True, own.random())


def test_compilers_that_know_the_random_functions_work_during_an_epoch():
    installed("numba"), installed("torch")
    script = """
        import random, numba, torch, devicestack as ds
        jitted = numba.njit(lambda: random.uniform(2, 3))
        traced = torch.compile(lambda x: x + random.uniform(2, 3), backend="eager", fullgraph=True)
        transform = lambda n: (int(jitted()), int(traced(torch.zeros(()))))
        print(list(ds.DeviceLoader(range(2), transform=transform, isolate_random=True)))
    """
    assert python(script) == "[(2, 2), (2, 2)]"


def test_iterable_that_seeds_at_its_start_goes_on_from_that_seed():
    class Eager:
        def __iter__(self):
            random.seed(1)
            return (random.random() for _ in range(3))

    def lazy():
        yield from Eager()

    own = random.Random(1)
    expected = [own.random() for _ in range(3)]
    assert [list(DeviceLoader(each, **ISOLATED)) for each in (Eager(), lazy())] == [expected] * 2


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("name", "draw"),
    [("random", random.random), ("numpy.random", rand), ("torch", lambda: need("torch").rand(1))],
)
def test_seeded_loader_warns_of_a_global_generator(name, draw, workers):
    draw()
    options = {"transform": lambda _: float(draw()), "workers": workers}
    loader = DeviceLoader(range(4), seed=0, **options)
    with pytest.warns(LoaderWarning, match=f"of {name},.*isolate_random=True") as caught:
        list(itertools.chain(loader, loader))
    assert [each.filename for each in caught] == [__file__]
    list(DeviceLoader(range(4), **options))
    list(DeviceLoader(range(4), seed=0, transform=lambda _: ds.sample_rng().random()))


@pytest.mark.parametrize("keys", [(0, 1), ("a", 2**70)], ids=str)
@pytest.mark.parametrize("way", [{}, ISOLATED, PROCESSES], ids=str)
def test_sample_that_a_sampler_repeats_is_augmented_anew(way, keys):
    def make(indices):
        draw = rand if way else lambda: ds.sample_rng().random()
        options = {"sampler": [keys[n] for n in indices], "transform": lambda _: draw()}
        return DeviceLoader(dict.fromkeys(keys), seed=0, batch_size=2, **options, **way)

    draws = numpy.concatenate(list(make([0, 0, 1, 0, 1, 0]))).tolist()
    assert len(set(draws)) == 6
    assert next(iter(make([1, 0]))).tolist() == [draws[2], draws[0]]
    resumed = make([0, 0, 1, 0, 1, 0])
    resumed.set_epoch(0, start=2)
    assert next(iter(resumed)).tolist() == draws[4:]
