import asyncio
import contextlib
import contextvars
import functools
import gc
import inspect
import pickle
import typing

import pytest

import devicestack as ds
from support import in_thread, need


def test_functions_and_methods(gpus):
    scope = ds.device(gpus[1])

    class Model:
        @scope
        def method(self, depth):
            return self.method(depth - 1) if depth else gpus.both()

        @scope
        @staticmethod
        def static():
            return gpus.both()

        @scope
        @classmethod
        def of_class(cls):
            return gpus.both()

    assert {Model().method(2), Model().static(), Model.of_class()} == {(gpus[1], gpus[1])}
    assert gpus.both() == (-1, 0)
    with pytest.raises(TypeError, match="functions and methods"):
        scope(Model)


def plain(x: int, *, y: str = "a") -> int:
    """Words."""


async def coroutine(x: int, *, y: str = "a") -> int:
    """Words."""


def generator(x: int, *, y: str = "a") -> typing.Iterator[int]:
    """Words."""
    yield


async def async_generator(x: int, *, y: str = "a") -> typing.AsyncIterator[int]:
    """Words."""
    yield


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
@pytest.mark.parametrize(
    "question",
    [
        inspect.signature,
        inspect.getdoc,
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
        typing.get_type_hints,
    ],
)
def test_inspect_sees_no_change(function, question):
    assert question(ds.device(64)(function)) == question(function)


def test_missing_gpu_raises_when_the_body_would_run(virtual):
    scope = ds.device(64)
    for start in (
        lambda: scope(plain)(1),
        lambda: next(scope(generator)(1)),
        lambda: asyncio.run(scope(coroutine)(1)),
    ):
        with pytest.raises(ds.DeviceUnavailableError):
            start()
    assert ds.device_stack() == ()


def test_generator_advanced_from_two_threads(gpus):
    @ds.device(gpus[1])
    def body():
        yield gpus.both()
        with ds.device(gpus[2]):
            yield gpus.both()
            with ds.device("cpu"):
                yield gpus.both()
        yield gpus.both()

    def advance(home):
        with ds.device(home):
            return next(running), gpus.both()

    running = body()
    homes = [0, gpus[3], 0, gpus[3]]
    inside = [(gpus[1], gpus[1]), (gpus[2], gpus[2]), (-1, gpus[2]), (gpus[1], gpus[1])]
    results = [in_thread(advance, home) for home in homes]
    assert results == [(seen, (home, home)) for seen, home in zip(inside, homes, strict=True)]


def test_inner_scope_of_a_cpu_generator_returns_to_the_present_callers_gpu(gpus):
    @ds.device("cpu")
    def body():
        with ds.device(gpus[1]):
            yield
        yield gpus.both()

    running = body()
    next(running)
    with ds.device(gpus[2]):
        assert next(running) == (-1, gpus[2])


def test_send_throw_close_and_return(gpus):
    seen = []

    @ds.device(gpus[1])
    def body():
        try:
            seen.append((yield 1))
            yield 2
        except KeyError:
            seen.append(gpus.both())
            return "result"
        finally:
            seen.append(gpus.both())

    running = body()
    assert (next(running), running.send("sent")) == (1, 2)
    with pytest.raises(StopIteration, match="result"):
        running.throw(KeyError())
    running = body()
    next(running)
    running.close()
    assert seen == ["sent", *[(gpus[1], gpus[1])] * 3]
    assert gpus.both() == (-1, 0)


def test_open_choice_and_use_last_for_the_whole_generator(gpus):
    @ds.device("cuda")
    def body():
        yield gpus.landed()
        yield gpus.landed()
        ds.gpu(gpus[3]).use()
        yield
        yield gpus.landed()

    running = body()
    with ds.device(gpus[1]):
        first = next(running)
    assert [first, *running] == [gpus[1], gpus[1], None, gpus[3]]
    assert gpus.both() == (-1, 0)


def test_none_keeps_a_generators_scopes_to_itself(gpus):
    @ds.device(None)
    def body():
        with ds.device(gpus[1]):
            yield ds.device_stack()
        yield gpus.both()

    running = body()
    assert (next(running), gpus.both()) == ((ds.gpu(gpus[1]),), (-1, 0))
    with ds.device(gpus[2]):
        assert next(running) == (gpus[2], gpus[2])


def test_other_context_variables_are_shared_as_before(virtual):
    other = contextvars.ContextVar("other")

    @ds.device(1)
    def body():
        other.set("inside")
        yield

    list(body())
    assert other.get() == "inside"


def test_coroutine_driven_by_hand(gpus):
    @ds.device(gpus[1])
    async def body():
        await asyncio.sleep(0)
        return gpus.both()

    running = body()
    running.send(None)
    assert gpus.both() == (-1, 0)
    with pytest.raises(StopIteration) as stop:
        running.send(None)
    assert stop.value.value == (gpus[1], gpus[1])


def test_things_that_return_coroutines(gpus, run):
    async def look(*args):
        await asyncio.sleep(0)
        return gpus.both(), await asyncio.to_thread(gpus.both)

    callable_object = type("Handler", (), {"__call__": look})()
    for function in (functools.partial(look), lambda: look(), callable_object):
        assert run(ds.device(gpus[1])(function)()) == ((gpus[1], gpus[1]),) * 2


def test_async_generator(gpus, run):
    seen = []

    @ds.device(gpus[1])
    async def body():
        try:
            with ds.device(gpus[2]):
                await asyncio.sleep(0)
                seen.append((yield gpus.both()))
                yield
        except KeyError:
            yield gpus.both()
        finally:
            await asyncio.sleep(0)
            seen.append(gpus.both())

    async def main():
        running = body()
        assert await anext(running) == (gpus[2], gpus[2])
        assert gpus.both() == (-1, 0)
        await asyncio.ensure_future(running.asend("sent"))
        assert await running.athrow(KeyError()) == (gpus[1], gpus[1])
        await asyncio.ensure_future(running.aclose())
        assert len([each async for each in body()]) == 2
        unfinished = body()
        await anext(unfinished)
        return unfinished  # the loop closes it when it shuts down

    run(main())
    gc.collect()
    one = (gpus[1], gpus[1])
    assert seen == ["sent", one, None, one, one]


def wrapped(function):
    return functools.wraps(function)(lambda *args: function(*args))


@pytest.mark.parametrize("how", ["decorator", "bind"])
def test_things_that_return_generators(gpus, how):
    def cover(function):
        return ds.device(gpus[1])(function if how == "decorator" else ds.bind)

    def covered(function):
        return cover(function) if how == "decorator" else cover(None)(function)

    seen = []

    def body():
        try:
            seen.append((yield gpus.both()))
            yield gpus.both()
        finally:
            seen.append(gpus.both())

    async def async_body():
        await asyncio.sleep(0)
        yield gpus.both()

    async def consume():
        async with covered(contextlib.asynccontextmanager(async_body))() as found:
            return [found, gpus.both(), *[each async for each in covered(wrapped(async_body))()]]

    def primed():
        running = body()
        next(running)
        return running

    one = (gpus[1], gpus[1])
    for function in (wrapped(body), lambda: body()):
        running = covered(function)()
        assert (next(running), gpus.both()) == (one, (-1, 0))
        running.close()
    assert covered(primed)().send("sent") == one
    assert seen == [one, one, "sent", one]
    with covered(contextlib.contextmanager(lambda: (gpus.both() for _ in "a")))() as found:
        assert (found, gpus.both()) == (one, (-1, 0))
    assert asyncio.run(consume()) == [one, (-1, 0), one]


def test_returning_a_generator_that_others_hold_does_not_close_it(virtual):
    shared = (number for number in range(3))
    get = ds.device(1)(lambda: shared)
    assert [next(get()) for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("id", [-1, 1])
def test_use_or_a_leaked_scope_inside_a_decorated_call(virtual, id):
    def leaky():
        with ds.device(3):
            yield

    @ds.device(id)
    def call(action):
        return action(), virtual.both()

    for _ in range(2):
        assert call(ds.gpu(2).use) == (None, (2, 2))
        assert (virtual.both(), call(virtual.both)[1]) == ((-1, 0), (id, max(id, 0)))
        leaked = leaky()
        with pytest.warns(ds.ScopeWarning):
            call(leaked.__next__)
        assert (virtual.both(), len(ds.device_stack())) == ((3, 3), 1)
        leaked.close()
        assert (virtual.both(), ds.device_stack()) == ((-1, 0), ())


def test_scope_inside_a_bound_call_leaves_the_loop_where_it_was(virtual, run):
    def work():
        with ds.device(2):
            pass

    async def main():
        for _ in range(2):
            bound()
            await asyncio.sleep(0)
            assert virtual.both() == (-1, 0)

    bound = ds.device(1)(ds.bind)(work)
    run(main())


def test_every_kind_pickles_by_value(virtual):
    """Dask and Ray send a script's functions so."""

    async def coroutine():
        return ds.current_gpu().id

    async def async_generator():
        yield ds.current_gpu().id

    def generator():
        yield ds.current_gpu().id

    def sent(function):
        return pickle.loads(need("cloudpickle").dumps(ds.device(2)(function)))()

    async def main():
        return await sent(coroutine), await anext(sent(async_generator))

    assert (sent(lambda: ds.current_gpu().id), *sent(generator), *asyncio.run(main())) == (2,) * 4
