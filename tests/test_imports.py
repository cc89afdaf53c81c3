"""What `import devicestack` costs and exposes, and how its layers depend on each other."""

import ast
import graphlib
import importlib.util
import inspect
import re
import typing

import pytest

import devicestack as ds
from support import ROOT, python

SOURCE = ROOT / "src" / "devicestack"
LAYERS = [
    ["_errors", "_checks", "_names", "_trees", "_argument_types", "_process_changes", "_waiting"],
    ["_backends"],
    *([f"_core.{name}"] for name in ("stack", "py311", "thread", "streams", "handoff", "loops")),
    ["_core"],
    ["_hardware"],
    ["_arrays", "_threads", "_array_libraries", "_steer"],
    ["_transport"],
    ["_loader", "_leases", "_multi_gpu"],
    ["_cli", "_pytest_plugin", "_old_pickles", "testing", "dask", "torch", "__main__", "__init__"],
]


def layer(module):
    names = [(level, name) for level, names in enumerate(LAYERS) for name in names]
    return next(level for level, name in names if f"{module}.".startswith(f"{name}."))


def imports(path):
    """Every module that the file imports at run time."""
    package = ".".join(path.relative_to(SOURCE.parent).parts[:-1])
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
            pending += node.orelse
        else:
            pending += ast.iter_child_nodes(node)


def test_imports_point_down_the_layers():
    upward, cupy_users = set(), set()
    for path in SOURCE.rglob("*.py"):
        module = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
        for name in imports(path):
            top, _, rest = name.partition(".")
            if top.startswith("cupy"):
                cupy_users.add(module.rpartition(".")[0])
            if (
                top == "devicestack"
                and rest not in ("", "__version__")
                and layer(rest) > layer(module)
            ):
                upward.add((module, rest))
    assert upward == {("_core.device", "_arrays.namespace.for_device")}  # dev.xp
    assert cupy_users == {"_backends.cuda"}


def test_no_import_circle_even_through_lazy_imports():
    modules = {}
    for path in SOURCE.rglob("*.py"):
        name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = path

    def module_of(name):
        return name if name in modules or "." not in name else module_of(name.rpartition(".")[0])

    graph = {
        name: {module_of(each) for each in imports(path)} & modules.keys() - {name}
        for name, path in modules.items()
    }
    graph["devicestack._core.device"].remove("devicestack._arrays.namespace")  # dev.xp
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_only_one_module_moves_a_thread():
    moves = re.compile(r"(backend|active|owner)\.(switch|restore|enter|leave)\(\w|\.setDevice")
    files = [path for path in SOURCE.rglob("*.py") if "_backends" not in path.parts]
    movers = {path.name for path in files if moves.search(path.read_text())}
    assert movers == {"thread.py", "streams.py"}  # whose `enter` and `leave` the first calls


def test_all_is_what_the_package_offers():
    public = {name for name in dir(ds) if not name.startswith("_")}
    assert public == {*ds.__all__, "testing"}
    assert all(getattr(ds, name) is not None for name in public)
    with pytest.raises(AttributeError):
        ds.no_such_name  # noqa: B018


def test_every_public_function_has_hints_that_resolve():
    functions = filter(inspect.isfunction, (getattr(ds, name) for name in ds.__all__))
    hints = {each.__name__: typing.get_type_hints(each) for each in functions}
    assert hints["as_device"] == {"spec": object, "return": ds.Device}


def test_import_and_cpu_scopes_load_nothing_heavy():
    script = """
        import sys
        import devicestack as ds
        with ds.device("cpu"):
            ds.get_device(), ds.as_device("cuda:1")
        print({"numpy", "cupy", "asyncio", "dataclasses", "ctypes"} & set(sys.modules))
    """
    assert python(script) == "set()"


def test_import_patches_nothing():
    script = """
        import asyncio, concurrent.futures, sys, threading
        def state():
            things = asyncio.BaseEventLoop, asyncio.Handle, threading.Thread
            things += (concurrent.futures.ThreadPoolExecutor,)
            return [dict(vars(each)) for each in things], sys.getprofile(), sys.gettrace()
        before = state()
        from devicestack import *
        print(state() == before)
    """
    assert python(script) == "True"


def test_parsing_pickling_and_cpu_work_never_start_cuda():
    script = """
        import pickle, cupy, numpy, devicestack as ds
        scope = ds.device("cuda")
        pickle.loads(pickle.dumps([ds.as_device("cuda:1"), ds.DeviceSpec.parse("/gpu:2")]))
        with ds.device("cpu"), ds.device(None), ds.ThreadPoolExecutor(1) as pool:
            pool.submit(ds.bind(ds.xp.zeros), 1).result()
            list(ds.DeviceLoader(ds.to_cpu(numpy.ones(4)), batch_size=2))
            ds.map_devices(ds.get_device, ["cpu"])
        print(machine.initialised)
    """
    assert python(script, gpus=2) == "False"


def test_without_numpy_and_cupy():
    script = """
        from devicestack import *
        import devicestack as ds, pytest
        with device("auto") as chosen:
            print(chosen, num_gpus(), try_gpu(), try_all_gpus(), list(DeviceLoader("ab".split())))
        with pytest.raises(DeviceUnavailableError, match="CuPy is not installed"), device(0):
            pass
        with pytest.raises(ImportError, match="pip install numpy"):
            xp.zeros(1)
        with ds.testing.virtual_gpus(2), device(1):
            print(current_gpu(), to_cpu(3))
    """
    expected = "cpu 0 cpu [<Device cpu>] ['ab']\ncuda:1 3"
    assert python(script, without=["numpy", "cupy"]) == expected


@pytest.mark.parametrize(("setting", "fast"), [(None, True), ("0", True), ("1", False)])
def test_plain_core_does_not_import_the_short_cuts(setting, fast):
    script = "import sys, devicestack; print('devicestack._core.fast' in sys.modules)"
    assert python(script, DEVICESTACK_PLAIN=setting) == str(fast)
