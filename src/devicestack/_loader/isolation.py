"""`isolate_random`: send draws from the global generators to generators of the sample's own.

Threads share the global generators, so saving and restoring their state around a sample would
race with every other thread. Instead, the functions that draw are replaced while a pass runs.
The replacements look at the calling thread's cursor, and without one they call the originals.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import sample

_SEEDING = frozenset(("seed", "setstate", "set_state", "manual_seed", "set_rng_state"))
_TORCH_FUNCTIONS = ("manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state")
_EVERY_SAMPLE = object()


def call_at(cursor: sample.Cursor, work: Callable[..., Any], *args: Any) -> Any:
    """Call the user's code under `cursor`."""
    token = sample.cursor.set(cursor)
    try:
        if not cursor.isolated or "torch" not in sys.modules:
            return work(*args)
        # A `with` on the mode would also set flags for the whole process, which threads corrupt.
        modes = sys.modules["torch.utils._python_dispatch"]
        modes._push_mode(_torch_classes()[0]())
        try:
            return work(*args)
        finally:
            modes._pop_mode()
    finally:
        sample.cursor.reset(token)


def global_states() -> dict[str, object]:
    """The state of each global generator, to be compared with a later one."""
    states: dict[str, object] = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        states["numpy.random"] = pickle.dumps(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.default_generator.get_state().tolist()
    return states


def advice(moved: list[str], isolated: bool) -> str:
    cure = "Pass isolate_random=True, or draw from devicestack.sample_rng()."
    if isolated:
        cure = (
            "isolate_random cannot reach code that holds the generator or one of its methods, as"
            " SciPy and scikit-learn do. Give that code a seed from devicestack.sample_rng()."
        )
    return (
        "This loader has a seed, but loading its first batch moved the global generator of"
        f" {' and '.join(moved)}. Workers share that, so runs will differ. {cure}"
    )


def _own_generator(library: str, seeding: bool = False) -> Any:
    """The generator that stands for a library's global one here. None outside isolated code."""
    at = sample.cursor.get()
    if at is not None and seeding and not at.isolated:
        at.seeded = library
    if at is None or not at.isolated:
        return None
    key, found = at.generators.get(library, (None, None))
    if key is not _EVERY_SAMPLE and key != at.key():
        key = at.key()
        digest = hashlib.blake2b(repr((library, at.seed, key)).encode(), digest_size=8).digest()
        found = _seeded(library, digest, found)
    if seeding and at.purpose == sample.READ:
        key = _EVERY_SAMPLE  # an iterable that seeds at its start means that for its later items
    at.generators[library] = key, found
    return found


def _seeded(library: str, digest: bytes, spare: Any) -> Any:
    if library == "random":
        return random.Random(int.from_bytes(digest))
    if library == "torch":
        return _torch_classes()[1]().manual_seed(int.from_bytes(digest))
    # Making one of these takes ten times as long as seeding it.
    found = spare or sys.modules["numpy"].random.RandomState(0)
    found.seed([int.from_bytes(digest[:4]), int.from_bytes(digest[4:])])
    return found


@functools.cache
def _torch_classes() -> tuple[Any, Any]:
    torch = sys.modules["torch"]

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc,name-defined]
        """Gives the sample's generator to each random operation on the CPU that has none."""

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first operation would import the compiler

        def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if torch.Tag.nondeterministic_seeded in call.tags and _takes_generator(call):
                like = args[0] if args else None
                device = kwargs.get("device") or getattr(like, "device", "cpu")
                given = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
                if str(device) == "cpu" and not given:
                    kwargs = {**kwargs, "generator": _own_generator("torch")}
                    return call.overloadpacket(*args, **kwargs)
            return call(*args, **kwargs)

    class Generator(torch.Generator):  # type: ignore[misc,name-defined]
        """It answers to the names of the functions that stand for the global one."""

        get_rng_state = torch.Generator.get_state
        set_rng_state = torch.Generator.set_state

        def manual_seed(self, seed: Any) -> Any:
            return super().manual_seed(int(seed))

    return Mode, Generator


@functools.cache
def _takes_generator(operation: Any) -> bool:
    packet = operation.overloadpacket
    return any("generator" in str(getattr(packet, name)._schema) for name in packet.overloads())


class _Redirected:
    """Stands in for one function of a global generator."""

    def __init__(self, library: str, name: str, original: Any) -> None:
        self._library, self._name, self.__wrapped__ = library, name, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = _own_generator(self._library, self._name in _SEEDING)
        return (self.__wrapped__ if own is None else getattr(own, self._name))(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def _global_functions() -> Iterator[tuple[Any, str, _Redirected]]:
    """Each one's module and name, and a stand-in for it."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    modules: list[tuple[str, Any, Any]] = [("random", random, random.Random)]
    if numpy:
        modules.append(("numpy", numpy.random, numpy.random.RandomState))
    if torch:
        modules += [("torch", each, _torch_classes()[1]) for each in (torch, torch.random)]
    for library, module, cls in modules:
        for name in _TORCH_FUNCTIONS if library == "torch" else module.__all__:
            method = "random_sample" if library == "numpy" and name in ("ranf", "sample") else name
            if hasattr(cls, method):
                function = getattr(module, name)
                original = function.__wrapped__ if type(function) is _Redirected else function
                yield module, name, _Redirected(library, method, original)


_lock = threading.RLock()  # re-entrant, because the garbage collector may call `_restore`
_owners: set[int] = set()
_replaced: list[tuple[dict[str, Any], str, _Redirected]] = []


def redirect_while_alive(owner: object) -> None:
    """Replace the functions in every module that names them, as `from random import ...` does."""
    with _lock:
        _owners.add(id(owner))
        weakref.finalize(owner, _restore, id(owner))
        stand_ins = {id(each.__wrapped__): each for _, _, each in _global_functions()}
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # a lazy module stays asleep
                if not stand_ins.keys().isdisjoint(map(id, list(names.values()))):
                    for name, value in list(names.items()):
                        if id(value) in stand_ins:
                            _replace(names, name, stand_ins[id(value)])
        # `random.choice` and the like draw through these two, wherever a program has put them.
        shared = random.choice.__self__  # type: ignore[attr-defined]
        for name in ("random", "getrandbits"):
            if type(method := getattr(shared, name)) is not _Redirected:
                _replace(vars(shared), name, _Redirected("random", name, method))


@contextlib.contextmanager
def noting_seeds() -> Iterator[None]:
    """In the block, seeding a global generator works as ever, and sets the cursor's `seeded`."""
    owner = object()
    try:
        with _lock:
            _owners.add(id(owner))
            for module, name, stand_in in _global_functions():
                if name in _SEEDING and type(getattr(module, name)) is not _Redirected:
                    _replace(vars(module), name, stand_in)
        yield
    finally:
        _restore(id(owner))


def _replace(names: dict[str, Any], name: str, stand_in: _Redirected) -> None:
    names[name] = stand_in
    _replaced.append((names, name, stand_in))


def _restore(owner: int) -> None:
    with _lock:
        _owners.discard(owner)
        while _replaced and not _owners:
            names, name, stand_in = _replaced.pop()
            if names.get(name) is stand_in:
                names[name] = stand_in.__wrapped__
