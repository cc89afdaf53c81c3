"""The hooks leave the loop, and the tools that watch it, working."""

import asyncio
import bdb
import cProfile
import gc
import logging
import pstats
import sys
import weakref

import pytest

import devicestack as ds
from support import need, python


def marker():
    return "called"


async def first_step(gpus):
    """Chooses the loop's first GPU while a bystander is already queued."""

    async def chooser():
        with ds.device(1):
            marker()
            await asyncio.sleep(0)
            marker()
            return gpus.landed()

    async def bystander():
        return gpus.landed()

    return await asyncio.gather(chooser(), bystander())


def test_loop_is_untouched_until_a_gpu_is_chosen(virtual, run):
    async def main():
        loop = asyncio.get_running_loop()
        before = set(vars(loop))
        with ds.device("cpu"), ds.device(None):
            assert set(vars(loop)) == before
        with ds.device(1):
            assert set(vars(loop)) > before

    run(main())


def test_closed_loop_is_collected(virtual, run):
    async def main():
        await first_step(virtual)
        return weakref.ref(asyncio.get_running_loop())

    loop = run(main())
    gc.collect()
    assert loop() is None


def test_task_factory_and_exception_handler(virtual, run):
    made, errors = [], []

    def factory(loop, coro, **options):
        made.append(coro.__name__)
        return asyncio.Task(coro, loop=loop, **options)

    def broken():
        raise KeyError

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factory)
        loop.set_exception_handler(lambda loop, context: errors.append(context))
        assert await first_step(virtual) == [1, 0]
        with ds.device(2):
            loop.call_soon(broken)
            await asyncio.create_task(asyncio.sleep(0))
        assert (loop.get_task_factory(), virtual.landed()) == (factory, 0)

    run(main())
    assert made[:3] == ["chooser", "bystander", "sleep"]
    assert isinstance(errors[0]["exception"], KeyError)
    assert "broken" in errors[0]["message"]


def test_debug_mode_names_slow_callbacks_and_keeps_its_checks(virtual, run, caplog):
    async def main():
        loop = asyncio.get_running_loop()
        with ds.device(1):
            loop.slow_callback_duration = 0
            loop.call_soon(marker)
            await asyncio.create_task(first_step(virtual), name="named-task")
            with pytest.raises(TypeError, match="coroutine"):
                loop.run_in_executor(None, main)

    with caplog.at_level(logging.WARNING, "asyncio"):
        run(main(), debug=True)
    if run.kind == "asyncio":  # uvloop's clock is too coarse to find these slow
        assert "Executing <Task finished name='named-task'" in caplog.text
        assert "Executing <Handle marker()" in caplog.text


@pytest.mark.parametrize("debug", [False, True])
def test_callbacks_may_come_by_keyword(virtual, run, debug):
    async def main():
        loop, seen = asyncio.get_running_loop(), asyncio.Queue()

        def look():
            seen.put_nowait(virtual.landed())

        with ds.device(2):
            loop.call_soon(callback=look)
            loop.call_soon_threadsafe(callback=look)
            loop.call_later(0, callback=look)
            loop.call_at(when=loop.time(), callback=look)
        return [await seen.get() for _ in range(4)]

    assert run(main(), debug=debug) == [2] * 4


def test_uvloop_names_a_slow_task(virtual, caplog):
    import time

    async def slow():
        began = time.monotonic()
        while time.monotonic() - began < 0.02:
            pass

    async def main():
        asyncio.get_running_loop().slow_callback_duration = 0.001
        with ds.device(1):
            await asyncio.create_task(slow(), name="named-task")

    with caplog.at_level(logging.WARNING, "asyncio"):
        need("uvloop").run(main(), debug=True)
    assert "name='named-task'" in caplog.text


def test_python_profiler(virtual, run):
    calls = []

    def profiler(frame, event, argument):
        calls.extend([1] * (event == "call" and frame.f_code is marker.__code__))

    sys.setprofile(profiler)
    try:
        result, after = run(first_step(virtual)), sys.getprofile()
    finally:
        sys.setprofile(None)
    assert (result, after, len(calls)) == ([1, 0], profiler, 2)


def test_cprofile(virtual, run):
    tracer = sys.gettrace()
    with cProfile.Profile() as profile:
        assert run(first_step(virtual)) == [1, 0]
    assert pstats.Stats(profile).get_stats_profile().func_profiles["marker"].ncalls == "2"
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("profiled", [False, True])
def test_debugger(virtual, run, profiled):
    class Stepper(bdb.Bdb):
        lines = 0

        def user_line(self, frame):
            self.lines += frame.f_code is marker.__code__
            self.set_step()

    debugger, profile, tracer = Stepper(), cProfile.Profile(), sys.gettrace()
    if profiled:
        profile.enable()
    try:
        result = debugger.runcall(run, first_step(virtual))
    finally:
        profile.disable()
        sys.settrace(tracer)
    assert (result, debugger.lines) == ([1, 0], 2)


@pytest.mark.parametrize("profiled", [False, True])
def test_coverage(run, tmp_path, profiled):
    need("coverage")
    (tmp_path / "program.py").write_text(
        "import asyncio, devicestack as ds\n"
        "async def chooser():\n"
        "    with ds.device(1):\n"
        "        len('before')\n"
        "        await asyncio.sleep(0)\n"
        "        return ds.current_gpu().id\n"
        "async def bystander():\n"
        "    return ds.current_gpu().id\n"
        "async def main():\n"
        "    return await asyncio.gather(chooser(), bystander())\n"
    )
    script = f"""
        import contextlib, cProfile, sys, coverage, support, devicestack as ds
        sys.path.insert(0, {str(tmp_path)!r})
        measure = coverage.Coverage(data_file=None, include="*/program.py")
        with ds.testing.virtual_gpus(2), measure.collect():
            import program
            with cProfile.Profile() if {profiled} else contextlib.nullcontext():
                print(support.runner({run.kind!r})(program.main()))
        print("missed", measure.analysis(program.__file__)[2])
    """
    assert python(script) == "[1, 0]\nmissed []"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.monitoring is new in 3.12")
@pytest.mark.parametrize("taken", [(), (3, 4)])
def test_monitoring_ids_are_given_back_or_done_without(virtual, run, taken):
    for id in taken:
        sys.monitoring.use_tool_id(id, "someone")
    try:
        assert run(first_step(virtual)) == [1, 0]
    finally:
        for id in taken:
            sys.monitoring.free_tool_id(id)
    assert [sys.monitoring.get_tool(id) for id in (3, 4)] == [None, None]


def test_subclassed_loop_is_hooked_through_its_public_methods(virtual):
    class Custom(asyncio.SelectorEventLoop):
        def call_soon(self, callback, *args, context=None):
            return super().call_soon(callback, *args, context=context)

    with asyncio.Runner(loop_factory=Custom) as runner:
        assert runner.run(first_step(virtual)) == [1, 0]
