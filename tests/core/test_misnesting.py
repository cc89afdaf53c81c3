"""Exits that come out of order or in another context, and `device(None)`."""

import contextlib
import contextvars
import itertools
import warnings

import pytest

import devicestack as ds
from support import in_thread


def leak(scope):
    def generator():
        with scope:
            yield

    running = generator()
    next(running)
    return running


def close_with_warning(leaked):
    with pytest.warns(ds.ScopeWarning, match="async def"):
        leaked.close()


def test_out_of_order_exit_removes_only_its_own_entry(gpus):
    leaked = leak(ds.device(gpus[1]))
    with ds.device(gpus[2]):
        with pytest.warns(ds.ScopeWarning, match="generator.*decorator") as caught:
            leaked.close()
        assert caught[0].filename == __file__
        assert gpus.both() == (gpus[2], gpus[2])
        assert len(ds.device_stack()) == 1
    assert gpus.both() == (-1, 0)


@pytest.mark.filterwarnings("ignore::devicestack.ScopeWarning")
@pytest.mark.parametrize("make", [ds.device, ds.as_device])
def test_every_order_of_exits(virtual, make):
    ids = [1, -1, 2, 1, -1]
    for order in itertools.permutations(range(len(ids))):
        leaked = dict(enumerate(leak(make(id)) for id in ids))
        for position in order:
            leaked.pop(position).close()
            left = [ids[at] for at in leaked]
            assert [each.id for each in ds.device_stack()] == left
            assert virtual.landed() == [0, *(id for id in left if id >= 0)][-1]


@pytest.mark.parametrize("id", [-1, 1])
def test_abandoned_generator_closes_its_scope(virtual, id):
    leaked = leak(ds.device(id))
    del leaked
    assert (ds.device_stack(), virtual.landed()) == ((), 0)


@pytest.mark.parametrize("specifier", ["cpu", "cuda:0"])
def test_foreign_exit_leaves_this_contexts_entry_of_the_same_scope(gpus, specifier):
    scope = ds.device(specifier)
    leaked = in_thread(leak, scope)
    with ds.device(gpus[2]), scope:
        before = gpus.both()
        close_with_warning(leaked)
        assert (gpus.both(), len(ds.device_stack())) == (before, 2)


def test_foreign_exit_on_the_entering_thread_restores_cuda(gpus):
    leaked = contextvars.Context().run(leak, ds.device(gpus[1]))
    contextvars.Context().run(close_with_warning, leaked)
    assert gpus.both() == (-1, 0)


@pytest.mark.parametrize("id", [-1, 1])
def test_exit_in_a_context_that_only_inherited_the_scope(virtual, id):
    def work():
        leaked, child = leak(ds.device(id)), contextvars.copy_context()
        child.run(close_with_warning, leaked)
        return child.run(ds.device_stack)

    assert in_thread(work) == (ds.as_device(id),)


@pytest.mark.parametrize("specifier", ["cpu", 1, None])
def test_exit_without_entry_does_nothing(virtual, specifier):
    with warnings.catch_warnings(action="error"), ds.device(2):
        ds.device(specifier).__exit__(None, None, None)
        assert virtual.both() == (2, 2)


@pytest.mark.parametrize("id", [-1, 1])
def test_exit_stack_inside_with_of_the_same_object(virtual, id):
    scope = ds.device(id)
    with scope, ds.device(2):
        with contextlib.ExitStack() as exits:
            exits.enter_context(scope)
            assert ds.get_device().id == id
        assert virtual.both() == (2, 2)
    assert virtual.both() == (-1, 0)


@pytest.mark.parametrize("id", [-1, 1])
def test_entry_and_exit_through_a_helper(virtual, id):
    def call(method, *args):
        with contextlib.nullcontext():
            method(*args)

    scope = ds.device(id)
    call(scope.__enter__)
    call(scope.__exit__, None, None, None)
    assert (ds.device_stack(), virtual.landed()) == ((), 0)


def test_foreign_exit_leaves_an_exit_stacks_entry(virtual):
    leaked = in_thread(leak, ds.gpu(1))
    with contextlib.ExitStack() as exits:
        exits.enter_context(ds.gpu(1))
        close_with_warning(leaked)
        assert virtual.both() == (1, 1)


def test_consumer_closes_a_decorated_generators_scope_between_steps(gpus):
    @ds.device(gpus[1])
    def generator():
        exits.enter_context(ds.device(gpus[2], gpus.new))
        while True:
            yield gpus.both(), any(gpus.streams())

    exits, steps = contextlib.ExitStack(), generator()
    assert next(steps)[0] == (gpus[2], gpus[2])
    with pytest.warns(ds.ScopeWarning):
        contextvars.copy_context().run(exits.close)
    assert gpus.both() == (-1, 0)
    assert next(steps) == ((gpus[1], gpus[1]), False)


def test_none_mends_a_plain_thread_and_pushes_nothing(gpus):
    def work():
        with ds.device(None) as found:
            during = found.id, gpus.landed(), len(ds.device_stack())
        return during, gpus.landed(), ds.device(None)(gpus.landed)()

    with ds.device(gpus[2]):
        context = contextvars.copy_context()
    assert in_thread(context.run, work) == ((gpus[2], gpus[2], 1), 0, gpus[2])


def test_use_outlasts_none(gpus):
    ds.gpu(gpus[1]).use()
    with ds.device(None):
        ds.gpu(gpus[2]).use()
    assert gpus.both() == (gpus[2], gpus[2])


@pytest.mark.parametrize("stream", [None, "new"])
def test_none_does_not_bring_back_a_scope_that_closed_inside_it(gpus, stream):
    leaked = leak(ds.device(gpus[1], stream))
    with ds.device(None):
        leaked.close()
    assert (gpus.both(), gpus.streams()) == ((-1, 0), (0, 0, 0, 0))


def test_exit_under_a_cpu_scope_goes_to_a_default_that_was_set_meanwhile(gpus):
    leaked = leak(ds.device(gpus[1]))
    ds.set_default_device(gpus[2])
    with ds.device("cpu"):
        with pytest.warns(ds.ScopeWarning):
            leaked.close()
        assert gpus.both() == (-1, gpus[2])


def test_bound_close_ends_a_leaked_scope(gpus):
    def leaky():
        with ds.device(gpus[1]):
            yield

    next(generator := leaky())
    ds.bind(generator.close)()
    assert (ds.device_stack(), gpus.both()) == ((), (-1, 0))
