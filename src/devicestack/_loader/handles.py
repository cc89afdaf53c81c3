"""Look for what threads must not share: open files, connections and other native handles."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import gc
import inspect
import io
import itertools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._data.holders import PLAIN
from .per_worker import PerWorker
from .tables import is_table_class

# These keep no state between calls, or lock it themselves. Nothing of theirs is looked into.
_SAFE = frozenset(
    "threading _thread queue _queue multiprocessing concurrent asyncio _asyncio _contextvars"
    " weakref logging tqdm unittest _pytest devicestack h5py cupy jaxlib sentencepiece tiktoken"
    " pathlib array _struct _abc _random random re".split()
)
# These libraries' own native objects are safe, but their Python objects may hold a user's.
_SAFE_NATIVE = frozenset("builtins collections functools itertools typing numpy torch".split())
# These crash if two threads are in them at once, even with different files.
SINGLE_THREADED = frozenset(("netCDF4", "tables"))
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_CACHED_FUNCTION = type(functools.cache(int))
# The look takes the same time for a source of any size.
_MAX_OBJECTS, _MAX_SCANNED, _MAX_FOLLOWED = 3000, 2048, 16
THREAD_CURE = (
    "An SQLite connection works only on the thread that opened it. Open it with"
    " devicestack.per_worker(lambda: sqlite3.connect(path)), or pass workers=0."
)


def find(holder: Any, name: str) -> dict[str, Any]:
    """Each handle that `holder` is or holds, by its path from `name`."""
    return {path: value for path, value in reachable(holder, name) if _is_handle(value)}


def shared_by(holder: Any) -> set[object]:
    """The `id`s of all that its calls might change, and the single-threaded libraries it uses."""
    keys: set[object] = {id(holder)}
    for _, value in reachable(holder, ""):
        if _is_handle(value) or type(value) is dict or namespace(value) is not None:
            keys.add(library_of(value) if library_of(value) in SINGLE_THREADED else id(value))
    return keys


def library_of(value: Any) -> str:
    """The package that a module, a class or an object's class comes from."""
    cls = type(value)
    if cls is types.ModuleType:
        return str(value.__name__).partition(".")[0]
    return str((value if issubclass(cls, type) else cls).__module__).partition(".")[0]


def is_tied_to_thread(handle: Any) -> bool:
    """Whether it is an SQLite connection or cursor that refuses every thread but its own."""
    if (connection := _sqlite_connection(handle)) is None:
        return False
    with ThreadPoolExecutor(1) as other:
        return is_wrong_thread(other.submit(connection.cursor).exception())


def _sqlite_connection(value: Any) -> Any:
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is None or not issubclass(type(value), (sqlite3.Connection, sqlite3.Cursor)):
        return None
    return getattr(value, "connection", value)


def is_wrong_thread(error: BaseException | None) -> bool:
    return library_of(error) == "sqlite3" and "same thread" in str(error)


def _is_handle(value: Any) -> bool:
    cls: Any = type(value)
    if cls in PLAIN:
        return False
    if library_of(value) in SINGLE_THREADED:
        return True
    if issubclass(cls, io.IOBase):
        with contextlib.suppress(ValueError):  # it has been detached from its file
            return not value.closed and value not in (sys.stdout, sys.stderr)
    if (connection := _sqlite_connection(value)) is not None:
        try:
            return bool(connection.total_changes >= 0)
        except sys.modules["sqlite3"].ProgrammingError:  # it is closed
            return False
    if cls is types.GeneratorType or (cls.__name__, library_of(cls)) == ("Tokenizer", "tokenizers"):
        return True
    if _is_opaque(cls) or not _is_native(cls):
        return False
    # A native object that is only data can be pickled. One that stands for a resource cannot.
    if cls not in _unpicklable:
        try:
            _unpicklable[cls] = value.__reduce_ex__(4) is None
        except Exception:
            _unpicklable[cls] = True
    return _unpicklable[cls]


_unpicklable: dict[type, bool] = {}


@functools.lru_cache(1024)
def _is_native(cls: type) -> bool:
    """Whether it, or a base, is written in another language and is not known to be safe."""
    own_types = [*vars(builtins).values(), *vars(types).values()]
    for base in cls.__mro__:
        made_by_class_statement = base.__flags__ & 0b11_1000_0000 == 0b10_0000_0000
        if made_by_class_statement and not inspect.isbuiltin(vars(base).get("__new__")):
            continue
        # Extensions that do not name their module, as LMDB's and Pillow's, say "builtins" too.
        if library_of(base) == "builtins" and not any(base is each for each in own_types):
            return not base.__name__.startswith(("Imaging", "Font", "dict_", "pybind11"))
        if library_of(base) not in _SAFE | _SAFE_NATIVE:
            return not base.__name__.endswith(("FuncPtr", "function_or_method"))
        if library_of(base) != "builtins":
            return False
    return False


@functools.lru_cache(1024)
def _is_opaque(cls: Any) -> bool:
    """Whether there is nothing to look for in its objects."""
    if issubclass(cls, (type, types.ModuleType)) or library_of(cls) in _SAFE:
        return True
    return is_table_class(cls) or any(each.__name__ == "ndarray" for each in cls.__mro__)


def is_dataset(cls: type) -> bool:
    """Whether it is indexable, and neither a plain container nor an array."""
    if not hasattr(cls, "__getitem__") or cls.__module__ == "builtins":
        return False
    return not (issubclass(cls, (Mapping, *_CONTAINERS)) or hasattr(cls, "shape"))


def reachable(root: Any, name: str) -> Iterator[tuple[str, Any]]:
    """`root` and what it holds, nearest first, each with its path. It runs no user's code."""
    pending, seen = deque([(name, root)]), {id(root): root}
    while pending:
        path, value = pending.popleft()
        yield path, value
        if type(value) in PLAIN or (len(seen) > _MAX_OBJECTS and not is_dataset(type(value))):
            continue
        for step, child in _children(value):
            if type(child) in PLAIN or id(child) not in seen:
                seen[id(child)] = child
                pending.append((path + step, child))


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    cls: Any = type(value)
    if cls is PerWorker:  # threads share only what is assigned to it, and its object's libraries
        yield from [(f".{name}", each.value) for name, each in value._settings.copy().items()]
        made = vars(value._local).get("object")
        shared = (each for _, each in reachable(made, "") if library_of(each) in SINGLE_THREADED)
        yield from (("", each) for each in itertools.islice(shared, 1))
    elif cls is types.FunctionType:
        yield from _variables(value)
    elif cls in (types.MethodType, types.BuiltinMethodType):
        yield from (("", value.__self__), ("", getattr(value, "__func__", None)))
    elif cls in (staticmethod, classmethod, property):
        yield "", value.fget if cls is property else value.__func__
    elif cls is _CACHED_FUNCTION:  # only the collector can list what it has cached
        yield from (("'s cache", each) for _, each in _entries(gc.get_referents(value)))
    elif not _is_opaque(cls):
        if issubclass(cls, functools.partial):
            yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        if issubclass(cls, _CONTAINERS):
            yield from _entries(value)
        if cls.__module__ != "builtins":
            yield from _attributes(value)


def _entries(container: Any) -> Iterator[tuple[str, Any]]:
    """Of a large container, the datasets and a few other objects from each end."""
    base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
    size = base.__len__(container)
    ends: list[Any] = [enumerate(base.__iter__(container))]
    if base is dict:
        ends = [iter(dict.items(container)), reversed(dict.items(container))]
    elif base is list:
        ends.append(zip(itertools.count(size - 1, -1), list.__reversed__(container)))
    for end in ends if size > _MAX_FOLLOWED else ends[:1]:
        with contextlib.suppress(RuntimeError):  # another thread is changing it
            pairs = list(itertools.islice(end, _MAX_SCANNED))
            if size > _MAX_FOLLOWED:
                pairs = [pair for pair in pairs if type(pair[1]) not in PLAIN]
                wanted = set(filter(is_dataset, {type(value) for _, value in pairs}))
                datasets = [pair for pair in pairs[_MAX_FOLLOWED:] if type(pair[1]) in wanted]
                pairs = pairs[:_MAX_FOLLOWED] + datasets
            yield from ((f"[{key!r}]", value) for key, value in pairs)


def namespace(value: Any) -> dict[str, Any] | None:
    """An object's own attributes, where it has any that are worth a look."""
    cls: Any = type(value)
    if cls.__module__ == "builtins" or not cls.__dictoffset__ or _is_opaque(cls):
        return None
    found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    return found


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    """Those of the object, of its slots, and of the program's own classes."""
    yield from [(f".{name}", each) for name, each in list((namespace(value) or {}).items())]
    for base in type(value).__mro__:
        programs = _is_programs(base)
        for name, each in list(vars(base).items()) if programs or "__slots__" in vars(base) else ():
            if type(each) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # an empty slot
                    yield f".{name}", each.__get__(value)
            elif programs and name != "__init__" and (callable(each) or name[:2] != "__"):
                yield f".{name}", each


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    """What a function has captured, its defaults, and the globals that the program's own use."""
    found = dict(function.__kwdefaults__ or {}, defaults=function.__defaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    loaded, names = _names(function.__code__) if _is_programs(function) else ((), ())
    found |= {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    for owner, value in list(found.items()):
        if issubclass(type(value), (type, types.ModuleType)) and _is_programs(value):
            found |= {f"{owner}.{name}": vars(value)[name] for name in names if name in vars(value)}
    return ((f"'s {name}", each) for name, each in found.items())


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it reads and the attributes, in its comprehensions and lambdas too."""
    loaded, attributes = [], []
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_GLOBAL":
            loaded.append(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(each.argval)
        elif isinstance(each.argval, types.CodeType):
            inner = _names(each.argval)
            loaded += inner[0]
            attributes += inner[1]
    return loaded, attributes


def _is_programs(code: Any) -> bool:
    """Whether a function, class or module is the program's own, and not an installed library's."""
    if type(code) is types.FunctionType:
        return not code.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
    module = sys.modules.get(code.__module__) if issubclass(type(code), type) else code
    names = getattr(module, "__dict__", {})
    if names.get("__name__") in sys.builtin_module_names:
        return False
    return not (names.get("__file__") or "").startswith(_LIBRARY_FOLDERS)
