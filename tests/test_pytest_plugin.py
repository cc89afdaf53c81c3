import asyncio
import unittest

import pytest

import devicestack as ds
from devicestack.testing import require_gpus
from support import environment, installed, need, need_simulator

MARKED = """
    import pytest
    @pytest.mark.gpu
    def test_one(): pass
    @pytest.mark.gpu(3)
    def test_three(): pass
    @pytest.mark.no_gpu
    def test_none(): pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *arguments):
        pytester.makepyfile(source)
        plugin = "devicestack._pytest_plugin"
        return pytester.runpytest_subprocess("-p", plugin, "-rs", "--strict-markers", *arguments)

    return run


def test_markers(run):
    result = run(MARKED, "--virtual-gpus", "2")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*2 virtual GPUs, no real ones", "*needs 3 GPUs*"])
    run(MARKED, "--virtual-gpus", "0").assert_outcomes(passed=1, skipped=2)
    run(MARKED, "--virtual-gpus", "2", "--require-gpus").assert_outcomes(
        passed=1, skipped=1, errors=1
    )


def test_bad_marker_and_option(run):
    source = "import pytest\n@pytest.mark.gpu('two')\ndef test(): pass"
    run(source).stdout.fnmatch_lines(["*takes one count of 1 or more*"])
    assert run(source, "--virtual-gpus=-1").ret == pytest.ExitCode.USAGE_ERROR


def test_virtual_libraries(run):
    installed("torch")
    source = """
        import torch, devicestack as ds
        def test(each_device):
            assert ds.to_device(torch.ones(1)).device == torch.device(str(each_device))
    """
    run(source, "--virtual-gpus=2", "--virtual-libraries=torch").assert_outcomes(passed=3)
    run(source, "--virtual-libraries=torch").stderr.fnmatch_lines(["*needs --virtual-gpus*"])
    result = run(source, "--virtual-gpus=1", "--virtual-libraries=torch,tf")
    result.stderr.fnmatch_lines(["*'tf' is no library*"])


def test_each_device(run):
    source = """
        import devicestack as ds
        def test(each_device):
            assert ds.get_device_from_array(ds.xp.ones(1)) == each_device
    """
    result = run(source, "--virtual-gpus", "2", "-v")
    result.stdout.fnmatch_lines(["*test?cpu? PASSED*", "*test?cuda:1(virtual)? PASSED*"])
    result.assert_outcomes(passed=3)
    run(source, "--virtual-gpus", "0").assert_outcomes(passed=1, skipped=1)


def test_each_device_comes_before_the_tests_other_fixtures(run):
    source = """
        import pytest, devicestack as ds
        @pytest.fixture(scope="module")
        def shared():
            return ds.get_device()
        @pytest.fixture
        def data():
            return ds.xp.ones(1)
        def test(data, shared, each_device):
            assert (ds.get_device_from_array(data), shared) == (each_device, ds.cpu())
    """
    run(source, "--virtual-gpus", "2", "-k", "cuda").assert_outcomes(passed=2)


def test_defaults_end_with_the_test_or_fixture_that_set_them(run):
    source = """
        import pytest, devicestack as ds
        def look():
            return ds.get_device().id, ds.current_gpu().id
        @pytest.fixture
        def using():
            ds.gpu(1).use()
        @pytest.fixture(scope="class")
        def default():
            ds.set_default_device(2)
        @pytest.mark.parametrize("choose", [ds.gpu(1).use, lambda: ds.set_default_device(1)] * 2)
        def test_call(choose):
            assert look() == (-1, 0)
            choose()
        @pytest.mark.usefixtures("default")
        class TestShared:
            def test_first(self, using):
                assert look() == (1, 1)
            def test_second(self):
                assert look() == (2, 2)
        def test_last():
            assert look() == (-1, 0)
    """
    run(source, "--virtual-gpus", "3").assert_outcomes(passed=7)


def test_open_scope_fails_its_own_test_only(run):
    source = """
        import pytest, devicestack as ds
        @pytest.fixture
        def scoped():
            with ds.device(1):
                yield
        def test_leaks(scoped):
            ds.device(2).__enter__()
        def test_clean():
            assert (ds.device_stack(), ds.current_gpu().id) == ((), 0)
    """
    result = run(source, "--virtual-gpus", "3")
    result.assert_outcomes(passed=1, failed=1, warnings=0)
    result.stdout.fnmatch_lines(["*left a device scope open*cuda:2*"])


def test_xdist_workers_share_the_visible_gpus(run, pytester, monkeypatch):
    need("xdist")
    need_simulator()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    pytester.makeconftest("import support; support.simulate(2)")
    source = """
        import os, cupy, support
        def test(worker_id):
            gpu = int(worker_id[2:]) % 2
            assert (cupy.empty(1).device.id, support.machine.contexts) == (gpu, {gpu})
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,7"
    """
    arguments = "-p", "xdist.plugin", "--dist=each", "--tx=3*popen", "--gpu-per-worker"
    run(source, *arguments).assert_outcomes(passed=3)


def test_other_projects_pay_nothing_and_keep_their_own_names(run, pytester):
    pytester.makeini("[pytest]\nmarkers = gpu: ours")
    source = """
        import sys, pytest
        @pytest.fixture
        def each_device():
            return "ours"
        @pytest.mark.gpu("any argument")
        def test(each_device):
            assert each_device == "ours"
            assert not {"numpy", "cupy"} & set(sys.modules)
    """
    run(source).assert_outcomes(passed=1)


def test_require_gpus_for_unittest():
    @require_gpus(3)
    class Whole(unittest.IsolatedAsyncioTestCase):
        async def test_async(self):
            await asyncio.sleep(0)
            self.fail()

        @require_gpus()
        def test_sync(self):
            self.fail()

    def outcome(count):
        result = unittest.TestResult()
        with ds.testing.virtual_gpus(count):
            unittest.defaultTestLoader.loadTestsFromTestCase(Whole).run(result)
        return len(result.skipped), len(result.failures)

    assert (outcome(2), outcome(3)) == ((2, 0), (0, 2))
