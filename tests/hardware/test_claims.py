"""`claim_gpu`, between real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request

import pytest

import devicestack as ds
import support
from devicestack._backends.cuda import identity, visibility
from devicestack._cli.main import main
from devicestack._hardware import claim_files, claims
from support import WAIT, environment, eventually, installed, python

# `worker()` forks a process that claims a GPU, and gives its process id and that GPU's number.
WORKERS = """
    import os, signal, devicestack as ds
    alive, lifeline = os.pipe()

    def start(devices=None, gate=None, **variables):
        answers, answer = os.pipe()
        if pid := os.fork():
            os.close(answer)
            return pid, answers
        try:
            os.close(lifeline)
            os.environ.update(variables)
            if gate is not None:
                os.read(gate, 1)
            os.write(answer, b"%d" % ds.claim_gpu(devices).id)
            os.read(alive, 1)
        finally:
            os._exit(0)

    def worker(devices=None, **variables):
        pid, answers = start(devices, **variables)
        return pid, int(os.read(answers, 9))

    def kill(pid):
        os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """No test sees another's claims, or those of the user's own programs."""
    monkeypatch.setenv(claim_files.VARIABLE, str(tmp_path))
    claims._forget_after_fork()
    yield tmp_path
    claims._forget_after_fork()


def program(script):
    return textwrap.dedent(WORKERS) + textwrap.dedent(script)


def on_virtual_gpus(script):
    body = textwrap.indent(textwrap.dedent(script), "    ")
    return python(f"{program('')}\nwith ds.testing.virtual_gpus(4):\n{body}")


def test_second_call_gives_the_same_gpu(gpus):
    device = ds.claim_gpu([gpus[2], gpus[1], "cpu"])
    assert (device, ds.claim_gpu(), ds.claim_gpu("all")) == (ds.gpu(gpus[1]),) * 3
    assert claims.claimants() == [[os.getpid()] * (n == device.id) for n in range(gpus.count)]


def test_bad_devices_change_nothing(virtual):
    for devices, error in (([], ValueError), ([9], ds.DeviceUnavailableError), (2, TypeError)):
        with pytest.raises(error):
            ds.claim_gpu(devices)
    assert ds.claim_gpu("2-3").id == 2
    with pytest.raises(ValueError, match=r"already claimed cuda:2.*'0,1' leaves out"):
        ds.claim_gpu("0,1")
    assert sum(map(len, claims.claimants())) == 1


def test_claim_ends_with_its_virtual_gpus():
    for gpu in (3, 1):
        with ds.testing.virtual_gpus(4):
            assert ds.claim_gpu([gpu]).id == gpu
            assert sum(map(len, claims.claimants())) == 1


def test_machine_with_no_gpu_gives_the_cpu_and_writes_nothing(folder):
    with ds.testing.virtual_gpus(0):
        assert ds.claim_gpu() is ds.cpu()
    assert not list(folder.iterdir())


def test_gpus_that_are_present_but_unusable_are_an_error(with_nvml):
    script = """
        import sys, pytest, devicestack as ds
        sys.modules["cupy"] = None
        with pytest.raises(ds.DeviceUnavailableError, match="CuPy is not installed"):
            ds.claim_gpu()
        print("refused")
    """
    assert with_nvml(script, gpus=None) == "refused"


def test_least_claimed_gpu_is_taken_as_workers_are_killed_and_replaced():
    script = """
        pids, gpus = zip(*(worker() for _ in range(6)))
        print(gpus)
        kill(pids[0]), kill(pids[2])  # GPU 0 keeps its later claim, and GPU 2 has none
        print([worker()[1] for _ in range(4)], worker("1,3")[1])
    """
    assert on_virtual_gpus(script) == "(0, 1, 2, 3, 0, 1)\n[2, 0, 2, 3] 1"


def test_processes_that_start_together_spread_evenly():
    script = """
        gate, opener = os.pipe()
        started = [start(gate=gate) for _ in range(16)]
        os.write(opener, bytes(16))
        print(sorted(int(os.read(answers, 9)) for _, answers in started))
    """
    assert on_virtual_gpus(script) == str(sorted([0, 1, 2, 3] * 4))


def test_forked_child_claims_anew_and_does_not_keep_its_parents_claim():
    script = """
        answers, answer = os.pipe()
        if not (parent := os.fork()):
            own = ds.claim_gpu().id
            os.write(answer, b"%d %d %d" % (own, worker()[1], ds.claim_gpu().id))
            os._exit(0)
        os.waitpid(parent, 0)
        print(os.read(answers, 9).decode(), worker()[1], worker()[1])
    """
    assert on_virtual_gpus(script) == "0 1 0 0 2"


def test_gpus_are_told_apart_by_identity_and_cuda_does_not_start(with_nvml):
    """NVML's GPU 0, whose UUID begins GPU-ab0, has the highest address, so CUDA calls it 3."""
    script = """
        print(ds.claim_gpu().id, machine.initialised)
        for visible in ("0,1", "1,0,2", "GPU-ab1,GPU-ab0", "3"):
            print(worker(CUDA_VISIBLE_DEVICES=visible)[1], end=" ")
        from devicestack._hardware.claims import claimants
        before = list(map(len, claimants()))
        ds.current_gpu()  # from here on, CUDA itself is asked
        print(before, list(map(len, claimants())), machine.contexts)
    """
    expected = "0 False\n1 2 1 0 [1, 1, 1, 2] [1, 1, 1, 2] set()"
    assert with_nvml(program(script), listed=4, gpus=4) == expected


def test_cuda_is_asked_where_nvml_cannot_tell_its_order(with_nvml):
    script = """
        print(worker(CUDA_DEVICE_ORDER="PCI_BUS_ID")[1], end=" ")
        machine.bus_order = [0, 2, 1]
        print(worker()[1], end=" ")
        machine.bus_order = [2, 0, 1]
        print(ds.claim_gpu().id, machine.initialised, machine.contexts)
    """
    assert with_nvml(program(script), listed=3, gpus=3, NVML_MIXED=1) == "0 1 2 True set()"


@pytest.mark.gpu
def test_nvml_and_cuda_agree_on_the_addresses(real):
    if real.kind != "real" or (found := visibility.addresses_without_cuda()) is None:
        pytest.skip("NVML cannot tell CUDA's order here")
    assert found == identity.addresses(ds._backends.cuda)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pool_replaces_a_killed_worker_on_the_same_gpu(folder, method):
    (folder / "program.py").write_text(
        textwrap.dedent(f"""
        import multiprocessing, os, signal, devicestack as ds

        def take_gpu(reports):
            global gpus
            (gpus := ds.testing.virtual_gpus(2)).__enter__()
            ds.set_default_device(ds.claim_gpu())
            reports.put((ds.get_device().id, os.getpid()))

        def work():
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            reports = context.SimpleQueue()
            with context.Pool(2, take_gpu, [reports]) as pool:
                pids = dict(reports.get() for _ in range(2))
                pool.apply_async(work)
                gpu, pid = reports.get()
                children = {{each.pid for each in multiprocessing.active_children()}}
                print(sorted(pids), children == {{pid, pids[1 - gpu]}})
        """)
    )
    command = [sys.executable, folder / "program.py"]
    printed = subprocess.check_output(command, env=environment(), text=True, timeout=WAIT)
    assert printed == "[0, 1] True\n"


def test_gunicorn_workers_each_get_a_gpu(folder):
    installed("gunicorn")
    support.need_simulator()
    (folder / "app.py").write_text(
        textwrap.dedent("""
        import os, pathlib, support, devicestack as ds
        support.simulate(4)
        import cupy

        control_socket_disable = True

        def post_fork(server, worker):
            ds.set_default_device(ds.claim_gpu())
            pathlib.Path(f"worker-{os.getpid()}-{cupy.empty(1).device.id}").touch()

        def application(environ, start_response):
            start_response("200 OK", [])
            return [b"%d-%d" % (os.getpid(), cupy.empty(1).device.id)]
        """)
    )
    (folder / "settings.py").write_text("from app import control_socket_disable, post_fork")

    def workers():
        return {tuple(map(int, each.name.split("-")[1:])) for each in folder.glob("worker-*")}

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = ["-w4", "-c", "settings.py", "-b", f"fd://{listener.fileno()}", "app"]
        command = [sys.executable, "-m", "gunicorn", *options]
        server = subprocess.Popen(
            command, cwd=folder, env=environment(), pass_fds=[listener.fileno()]
        )
        try:
            eventually(lambda: len(workers()) == 4)
            first = workers()
            assert sorted(gpu for _, gpu in first) == [0, 1, 2, 3]
            os.kill(next(pid for pid, gpu in first if gpu == 2), signal.SIGKILL)
            eventually(lambda: len(workers()) == 5)
            assert [gpu for _, gpu in workers() - first] == [2]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://127.0.0.1:{listener.getsockname()[1]}", None, WAIT) as reply:
                assert tuple(map(int, reply.read().split(b"-"))) in workers()
        finally:
            server.terminate()
            server.wait(WAIT)


def test_names_that_another_user_has_taken_are_passed_over(virtual, folder, monkeypatch):
    open_to_all, link, file, theirs = (
        folder / f"devicestack-claims-{os.geteuid()}-{suffix}" for suffix in range(4)
    )
    (elsewhere := folder / "elsewhere").mkdir(0o700)
    open_to_all.mkdir(), open_to_all.chmod(0o777)
    link.symlink_to(elsewhere), file.touch(), theirs.mkdir(0o700)
    lstat = type(folder).lstat

    def with_another_owner(path):  # only root could really give the folder away
        found = list(lstat(path))
        found[4] += path == theirs
        return os.stat_result(found)

    monkeypatch.setattr(type(folder), "lstat", with_another_owner)
    assert ds.claim_gpu().id == 0
    assert [list(each.iterdir()) for each in (open_to_all, elsewhere, theirs)] == [[], [], []]
    (own,) = {each.parent for each in folder.glob("*/virtual-0")}
    assert own.stat().st_mode & 0o777 == 0o700
    open_to_all.rmdir(), theirs.rmdir()  # later processes must not move to a name that came free
    assert on_virtual_gpus("print(ds.claim_gpu().id)") == "1"


def test_directory_that_cannot_be_used_is_named(virtual, folder, monkeypatch):
    monkeypatch.setenv(claim_files.VARIABLE, str(folder / "missing"))
    with pytest.raises(ds.DeviceUnavailableError, match=r"missing.*Set DEVICESTACK_CLAIMS_DIR"):
        ds.claim_gpu()


def test_command_line_shows_the_claims(virtual, folder, capsys):
    assert main(["--json"]) == 0
    found = json.loads(capsys.readouterr().out)["devices"]
    assert [each["claimed_by"] for each in found] == [None, [], [], [], []]
    assert not list(folder.iterdir())
    ds.claim_gpu([2])
    command = [sys.executable, "-m", "devicestack", "--virtual", "4"]
    printed = subprocess.check_output(command, env=environment(), text=True)
    (line,) = (line for line in printed.splitlines() if "claimed" in line)
    assert (line.split()[0], line.endswith(f"by process {os.getpid()}")) == ("cuda:2", True)


# As on NFS, where `flock` is a POSIX lock on the whole file. A lock of an open file description
# is one too, and like `flock` it conflicts with its own process's `lockf`.
LIKE_NFS = """
    import fcntl, stat, struct
    def flock(file, operation, local=fcntl.flock):
        if stat.S_ISDIR(os.fstat(file).st_mode):
            return local(file, operation)
        kind = fcntl.F_RDLCK if operation & fcntl.LOCK_SH else fcntl.F_WRLCK
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, 0, 0, 0))
    fcntl.flock = flock
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks")
@pytest.mark.parametrize("other", ["LOCK_SH", "LOCK_EX"])
def test_where_flock_conflicts_with_lockf(folder, other):
    script = f"""
    print([worker()[1] for _ in range(5)])
    import pathlib
    (path,) = pathlib.Path({str(folder)!r}).glob("*/virtual-1")
    os.close(lifeline), [os.wait() for _ in range(5)]
    flock(os.open(path, os.O_RDWR), fcntl.{other})
    try:
        ds.claim_gpu([1])
    except ds.DeviceUnavailableError as error:
        print("locked the whole file" in str(error))
    """
    assert on_virtual_gpus(LIKE_NFS + script) == "[0, 1, 2, 3, 0]\nTrue"


def test_folder_is_locked_against_cleaning(virtual, folder):
    fcntl = support.need("fcntl")
    ds.claim_gpu()
    opened = os.open(next(folder.iterdir()), os.O_RDONLY)
    with pytest.raises(BlockingIOError):  # systemd tries this before it deletes old files
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(opened)
