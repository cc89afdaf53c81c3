"""The samples that a release stores in `tests/released`, and the programs that made them.

To record a release, put its `src` and this `tests` on PYTHONPATH, install the heavy libraries, and
run `python -m support.released > tests/released/VERSION.json`.
"""

import functools
import inspect
import itertools
import json
import pickle
import random

import numpy

import devicestack as ds

from .gpus import need

VALUES = [
    *("cpu()", "gpu(2)", 'DeviceSpec.parse("/job:a/gpu:1")'),
    *('DeviceInfo("a", (9, 0), 1)', "MemoryInfo(1, 2)", "MemoryStats(1, 2)"),
    *('device("cpu")', "device(2)", 'device("cuda")', 'device("auto")', "device(None)"),
    *("device(DeviceSpec())", 'device(2, "new")', 'device("auto", "new")'),
    *("bind(device_stack)", "device(2)(bind)(device_stack)", 'device("cpu")(bind)(device_stack)'),
    *("xp", "xp.zeros", "xp.add", "xp.linalg", "gpu(2).xp"),
]
ORDERS = [
    {"seed": 0},
    {"seed": 2**70, "drop_last": True, "shuffle_buffer": 5},
    {"seed": 7, "shard": [1, 3], "uneven": "pad"},
    {"seed": 7, "shard": [2, 4], "uneven": "drop"},
]
RESUMED = [
    ("range", {"batch_size": 4}),
    ("range", {"batch_size": 4, "shuffle": True}),
    ("range", {"batch_size": 2, "sampler": [*range(22, 0, -2)]}),
    ("range", {"batch_sampler": [[0], [5, 6], [2, 1, 9], [3], [4]]}),
    ("array", {"batch_size": 2, "shuffle": True, "seed": 7, "shard": [1, 3], "uneven": "pad"}),
    ("range", {"batch_size": 4, "shuffle": True, "seed": 1, "processes": True}),
    ("iterable", {"batch_size": 4, "drop_last": True}),
    ("iterable", {"batch_size": 4, "shuffle": True, "seed": 3, "shuffle_buffer": 5}),
    ("iterable", {"batch_size": 2, "shard": [1, 2]}),
    ("stateful iterable", {"batch_size": 4}),
    ("stateful iterable", {"batch_size": 2, "shard": [1, 2]}),
    ("stateful iterable", {"batch_size": 4, "shuffle": True, "seed": 3, "shuffle_buffer": 5}),
]
# Each is a source, the library whose global generator the transform draws from, and more options.
ISOLATED = [
    (source, library, options)
    for library in ("random", "numpy", "torch")
    for source, options in (
        ("range", {"batch_size": 12}),
        ("range", {"batch_size": 4, "shuffle": True, "shard": [1, 3]}),
        ("range", {"batch_size": 2, "sampler": [3, 3, 1, 3]}),
        ("iterable", {"batch_size": 4, "shard": [1, 3]}),
    )
]
_COLUMNS = "{'n': [1, 2, 3, 4], 'x': [0.5, 1.5, 2.5, 3.5], 's': list('abcd')}"
_EMBEDDINGS = "{'e': [[1.0, 2.0]] * 4}"
BATCHES = [
    "range(4), batch_size=2",
    "[0.5, 1.5], batch_size=2",
    "[True, False], batch_size=2",
    "['a', 'b'], batch_size=2",
    "[2**70, 1], batch_size=2",
    "[[1, 2], [3, 4]], batch_size=2",
    "[(numpy.ones(3, 'f'), 1, 'a', None)] * 2, batch_size=2",
    "[{'x': numpy.ones((2, 3), 'u1'), 'when': numpy.zeros(1, 'M8[s]')}] * 2, batch_size=2",
    "[numpy.float32(1)] * 2, batch_size=2",
    "[{'x': numpy.ones((2, 3)), 'names': ['a', 'b']}]",
    "numpy.ones((4, 3), 'f2'), batch_size=2",
    "numpy.array(['a', 'b']), batch_size=2",
    "iter([numpy.ones(3)] * 2), batch_size=2",
    "range(4), batch_size=2, collate=list",
    "range(4), batch_size=2, collate=lambda items: {'x': numpy.array(items), 'n': len(items)}",
    "need('torch').ones(4, 3), batch_size=2",
    "[(need('torch').ones(3), 1)] * 2, batch_size=2",
    "[need('torch').ones(2, 3)]",
    "[need('torch').ones(3)] * 2, batch_size=2, collate=need('torch').stack",
    "[need('jax.numpy').ones(3)] * 2, batch_size=2",
    f"need('pandas').DataFrame({_COLUMNS}), batch_size=2",
    f"need('pandas').DataFrame({_EMBEDDINGS}), batch_size=2",
    f"[need('pandas').DataFrame({_COLUMNS})]",
    "[need('pandas').DataFrame({'a': [0.5, 1.5], 'b': [2.5, 3.5]})]",
    "need('pandas').Series([1, 2]), batch_size=2",
    f"need('polars').DataFrame({_COLUMNS}), batch_size=2",
    f"need('polars').DataFrame({_EMBEDDINGS}), batch_size=2",
    f"need('pyarrow').table({_COLUMNS}), batch_size=2",
    f"need('pyarrow').table({_EMBEDDINGS}), batch_size=2",
]
PLACES = ["device='cpu'", "device=1", "devices=[1, 2]"]


class Stream:
    def __iter__(self):
        return iter(range(23))


class StatefulStream:
    """It could resume itself, which release 0.2.0 never asked of it."""

    position = 0

    def __iter__(self):
        while self.position < 23:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def source_of(kind):
    sources = {"range": range(23), "array": numpy.arange(23), "iterable": Stream()}
    return sources.get(kind, StatefulStream())


def value_of(text):
    return eval(text, {name: getattr(ds, name) for name in ds.__all__})


def listed(batches):
    return [batch.tolist() for batch in batches]


def epochs(kind, options):
    loader = ds.DeviceLoader(source_of(kind), batch_size=4, shuffle=True, **options)
    return [listed(loader), listed(loader)]


def draws():
    loader = ds.DeviceLoader(
        range(3), transform=lambda _: int(ds.sample_rng().integers(10**9)), seed=5
    )
    return [list(loader), list(loader)]


def _draw(library, sample):
    if library == "torch":
        return int(need("torch").randint(10**9, ()))
    return random.randrange(10**9) if library == "random" else int(numpy.random.randint(10**9))


def global_draws(kind, library, options, way):
    """Two epochs of what a transform draws. `way` is "isolate_random" or "processes"."""
    need(library)
    draw = functools.partial(_draw, library)
    loader = ds.DeviceLoader(source_of(kind), transform=draw, seed=5, **{way: True}, **options)
    return [listed(loader), listed(loader)]


def form_of_batch(arguments):
    """The types, dtypes, shapes and devices in a loader's first batch. It needs virtual GPUs."""
    names = {"ds": ds, "numpy": numpy, "need": need}
    with eval(f"ds.DeviceLoader({arguments})", names) as loader:
        return _form(next(iter(loader)))


def _form(value):
    if isinstance(value, dict):
        return {key: _form(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *map(_form, value)]
    name = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    if not hasattr(value, "dtype"):
        return name
    return f"{name} {value.dtype} {tuple(value.shape)} {ds.get_device_from_array(value)}"


def _signatures():
    found = {name: getattr(ds, name) for name in ds.__all__}
    found |= {f"testing.{name}": getattr(ds.testing, name) for name in ds.testing.__all__}
    built = ("DeviceLoader", "DevicePool", "DeviceSpec", "ThreadPoolExecutor")
    for owner in (*built, "Device", "Thread"):
        members = vars(found[owner]).keys()
        found |= {f"{owner}.{n}": getattr(found[owner], n) for n in members if n[0] != "_"}
    built += ("DeviceInfo", "MemoryInfo", "MemoryStats")
    return {
        name: _parameters(value) if is_function(value) or name in built else None
        for name, value in sorted(found.items())
    }


def is_function(value):
    return inspect.isroutine(value) and callable(value)  # a cached property is a routine too


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _pickles():
    texts = list(VALUES)
    for name in ds.__all__:
        if inspect.isfunction(getattr(ds, name)):
            texts.append(f"bind({name})")
        elif name.endswith(("Error", "Warning")):
            texts.append(f'{name}("why")')
    return {text: pickle.dumps(value_of(text), 0).decode("latin1") for text in texts}


def _saved_mid_epoch(kind, options):
    loader = ds.DeviceLoader(source_of(kind), **options)
    list(loader)
    running = iter(loader)
    next(running), next(running)
    case = {"source": kind, "options": options, "state": loader.state_dict()}
    return {**case, "rest": listed(running), "next epoch": listed(loader)}


def _draws_by(way, cases):
    return [{"case": case, "epochs": global_draws(*case, way)} for case in cases]


def record():
    orders = itertools.product(("range", "array", "iterable"), ORDERS)
    batches = map(", ".join, itertools.product(BATCHES, PLACES))
    return {
        "signatures": _signatures(),
        "pickles": _pickles(),
        "orders": [{"source": s, "options": o, "epochs": epochs(s, o)} for s, o in orders],
        "draws": draws(),
        "draws in processes": _draws_by("processes", ISOLATED[::4]),
        "isolated draws": _draws_by("isolate_random", ISOLATED),
        "batches": {arguments: form_of_batch(arguments) for arguments in batches},
        "states": [_saved_mid_epoch(*case) for case in RESUMED],
    }


def _one_sample_a_line(section):
    if isinstance(section, dict):
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items()]
        return "{\n" + ",\n".join(lines) + "\n }"
    return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in section) + "\n ]"


if __name__ == "__main__":
    with ds.testing.virtual_gpus(4):
        sections = [f' "{name}": {_one_sample_a_line(each)}' for name, each in record().items()]
    print("{\n" + ",\n".join(sections) + "\n}")
