import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext

import pytest

import devicestack as ds
from devicestack._cli.main import main
from devicestack._hardware.launcher import LAUNCHERS
from support import environment, need, need_simulator
from support.gpus import skip_or_fail

RANK = """
import json, pathlib, sys, support
machine = support.simulate(4)
import devicestack as ds
ds.set_default_device(ds.local_device())
batches = list(ds.DeviceLoader(range(10), batch_size=2, shuffle=True, seed=0, shard="auto"))
items = [item for batch in batches for item in batch.get().tolist()]
gpus = {batch.device.id for batch in batches} | machine.contexts
pathlib.Path(sys.argv[1], f"{ds.get_device().id}.json").write_text(json.dumps([list(gpus), items]))
"""


def shard():
    return list(ds.DeviceLoader(range(6), shard="auto"))


@pytest.mark.parametrize(("visible", "share", "id"), [(1, 0, 0), (4, 0, 3), (0, 0, -1), (2, 1, 1)])
def test_local_rank_3(monkeypatch, visible, share, id):
    monkeypatch.setenv("LOCAL_RANK", "3")
    with ds.testing.virtual_gpus(visible):
        assert ds.local_device(share=share).id == id


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setenv("SLURM_LOCALID", "3")
    with (
        ds.testing.virtual_gpus(2),
        pytest.raises(ds.DeviceUnavailableError, match="SLURM_LOCALID=3"),
    ):
        ds.local_device()


def test_innermost_launcher_wins(virtual, monkeypatch):
    assert (ds.local_device().id, shard()) == (0, list(range(6)))
    names = [
        ("SLURM_LOCALID", "SLURM_PROCID", "SLURM_NTASKS"),
        ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"),
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("LOCAL_RANK", "RANK", "WORLD_SIZE"),
    ]
    for number, variables in enumerate(names):
        for name, value in zip(variables, (3 - number, number, 6), strict=True):
            monkeypatch.setenv(name, str(value))
        assert (ds.local_device().id, shard()) == (3 - number, [number])


def test_size_without_a_rank_is_not_taken_for_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ds.InvalidDeviceError, match="did not set RANK"):
        shard()


def test_slurm_step_and_batch_script(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "6"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ds.InvalidDeviceError, match="Start it with srun"):
        shard()
    assert main(["--virtual", "1", "--no-kernels"]) == 0  # a report needs no shard
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert shard() == [0, 2, 4]


def launched(monkeypatch, text):
    for pair in text.split():
        monkeypatch.setenv(*pair.split("="))


SLURM = "SLURM_LOCALID=0 SLURM_PROCID=0 SLURM_NTASKS=2"


@pytest.mark.parametrize("outer", ["", SLURM])
@pytest.mark.parametrize(
    "inner",
    [
        "PALS_LOCAL_RANKID=2 PALS_RANKID=5 PMI_RANK=5 PMI_SIZE=6",
        "PALS_LOCAL_RANKID=2 PALS_RANKID=5 PMIX_RANK=5 RANK=5 WORLD_SIZE=6",
        "PMI_LOCAL_RANK=2 PMI_RANK=5 PMI_SIZE=6",
        "FLUX_TASK_LOCAL_ID=2 FLUX_TASK_RANK=5 FLUX_JOB_SIZE=6 PMI_RANK=5 PMI_SIZE=6",
        "JSM_NAMESPACE_LOCAL_RANK=2 JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=6",
        "MV2_COMM_WORLD_LOCAL_RANK=2 MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=6",
        "MVP_COMM_WORLD_LOCAL_RANK=2 PMI_RANK=5 PMI_SIZE=6",
        "MPI_LOCALRANKID=2 MPI_RANKID=5 MPI_NRANKS=6",
        "HOROVOD_LOCAL_RANK=2 HOROVOD_RANK=5 HOROVOD_SIZE=6",
        "PADDLE_LOCAL_RANK=2 PADDLE_GLOBAL_RANK=5 PADDLE_GLOBAL_SIZE=6",
        "LOCAL_RANK=2 RANK=5 WORLD_SIZE=6 PALS_LOCAL_RANKID=0 PMI_RANK=1 PMI_SIZE=2",
        "LOCAL_RANK=2 RANK=5 WORLD_SIZE=6 RAY_RAYLET_PID=9",
        "RANK=0 WORLD_SIZE=1 MPI_LOCALRANKID=2 PMI_RANK=5 PMI_SIZE=6",
        "PMI_RANK=5 PMI_SIZE=6 PMIX_RANK=5 SLURM_LOCALID=2 SLURM_PROCID=5 SLURM_NTASKS=6",
        "LOCAL_RANK=2 SLURM_LOCALID=2 SLURM_PROCID=5 SLURM_NTASKS=6",
    ],
)
def test_launchers_alone_and_inside_others(virtual, monkeypatch, outer, inner):
    launched(monkeypatch, f"{outer} {inner}")
    assert (ds.local_device().id, shard()) == (2, [5])


@pytest.mark.parametrize("outer", ["", SLURM])
@pytest.mark.parametrize(
    ("inner", "gpu", "items"),
    [
        ("PALS_LOCAL_RANKID=2 PALS_RANKID=5", 2, None),
        ("LOCAL_RANK=0 WORLD_SIZE=4", 0, None),
        ("PMI_RANK=5 PMI_SIZE=6", None, [5]),
        ("PMIX_RANK=5", None, None),
        ("ALPS_APP_PE=5", None, None),
        ("WORLD_SIZE=6", None, None),
    ],
)
def test_ranks_that_cannot_be_told_apart(virtual, monkeypatch, outer, inner, gpu, items):
    launched(monkeypatch, f"{outer} {inner}")
    with pytest.warns(RuntimeWarning, match="several ranks") if gpu is None else nullcontext():
        assert ds.local_device().id == (gpu or 0)
    with pytest.raises(ds.InvalidDeviceError, match="did not set") if not items else nullcontext():
        assert shard() == items


@pytest.mark.parametrize("outer", ["", SLURM])
@pytest.mark.parametrize(
    ("inner", "gpu", "items"),
    [
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", 1, [1, 3, 5]),
        ("LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=1", 0, [0, 1, 2, 3, 4, 5]),
        ("LOCAL_RANK=1 NODE_RANK=2 WORLD_SIZE=6 LOCAL_WORLD_SIZE=2", 1, [5]),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=6 RANK=4", 1, [4]),  # torchrun, told its host
    ],
)
def test_lightning(virtual, monkeypatch, outer, inner, gpu, items):
    launched(monkeypatch, f"{outer} {inner}")
    assert (ds.local_device().id, shard()) == (gpu, items)


def test_lightning_on_a_later_host_is_not_guessed(virtual, monkeypatch):
    launched(monkeypatch, "LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=6")
    with pytest.raises(ds.InvalidDeviceError, match=r"Lightning .* Set LOCAL_WORLD_SIZE"):
        shard()
    assert ds.local_device().id == 1


SECOND_OF_TWO = [
    "SLURM_LOCALID=1 SLURM_PROCID=1 SLURM_NTASKS=2",
    "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
]


@pytest.mark.parametrize("outer", ["", *SECOND_OF_TWO])
@pytest.mark.parametrize(
    "stray",
    [
        "LOCAL_RANK=-1",
        "LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=-1 NODE_RANK=0",
        "LOCAL_RANK=-1 WORLD_SIZE=1",
        "WORLD_SIZE=1",
        "HOROVOD_SIZE=1",
        "WORLD_SIZE=1 HOROVOD_SIZE=1",
    ],
)
def test_variables_that_name_no_rank_change_nothing(virtual, monkeypatch, outer, stray):
    launched(monkeypatch, f"{outer} {stray}")
    assert (ds.local_device().id, shard()) == ((1, [1, 3, 5]) if outer else (0, list(range(6))))


@pytest.mark.parametrize("half", ["RANK=0", "LOCAL_RANK=0"])
def test_half_a_launcher_does_not_hide_slurms_ranks(virtual, monkeypatch, half):
    launched(monkeypatch, f"{SECOND_OF_TWO[0]} {half} WORLD_SIZE=1")
    with pytest.raises(ds.InvalidDeviceError, match=r"WORLD_SIZE=1 .* but Slurm"):
        shard()
    with pytest.warns(RuntimeWarning, match="several") if half == "RANK=0" else nullcontext():
        assert ds.local_device().id == 0
    launched(monkeypatch, "RANK=0 LOCAL_RANK=0")  # each task runs a torchrun of its own
    assert shard() == list(range(6))


def test_one_rank_in_a_batch_script(monkeypatch):
    launched(monkeypatch, f"{SLURM} SLURM_JOB_ID=7 RANK=0 WORLD_SIZE=1")
    assert shard() == list(range(6))


def test_auto_as_people_type_it():
    assert list(ds.DeviceLoader(range(2), shard=" Auto", uneven="Pad ")) == [0, 1]


@pytest.mark.parametrize(
    "launcher", [each for each in LAUNCHERS if all(each[1:4])], ids=lambda each: each.name
)
@pytest.mark.parametrize("text", ["", "one", "-2", "1.0"])
def test_malformed_variable_is_named(monkeypatch, launcher, text):
    monkeypatch.setenv(launcher.local_rank, text)
    with pytest.raises(ds.InvalidDeviceError, match=launcher.local_rank):
        ds.local_device()
    monkeypatch.setenv(launcher.rank, "2")
    shared = [each.local_rank for each in LAUNCHERS].count(launcher.local_rank) > 1
    with pytest.raises(
        ds.InvalidDeviceError, match=f"did not set {'' if shared else launcher.size}"
    ):
        shard()
    for size in (text, "2"):
        monkeypatch.setenv(launcher.size, size)
        with pytest.raises(ds.InvalidDeviceError, match=f"{launcher.size}="):
            shard()


def torchrun():
    need("torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", *loopback]


def mpirun():
    program = os.environ.get("MPIRUN") or shutil.which("mpirun")
    if not program:
        skip_or_fail("Open MPI's mpirun is not installed", "mpirun")
    options = ["--oversubscribe", "--bind-to", "none", "--host", "localhost:4"]
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return [program, "-n", "4", *options, *as_root, sys.executable]


@pytest.mark.parametrize("launcher", [torchrun, mpirun])
def test_real_launcher(launcher, tmp_path):
    need_simulator()
    (tmp_path / "rank.py").write_text(RANK)
    command = [*launcher(), tmp_path / "rank.py", tmp_path]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = [json.loads((tmp_path / f"{gpu}.json").read_text()) for gpu in range(4)]
    assert [gpus for gpus, _ in ranks] == [[0], [1], [2], [3]]
    assert sorted(item for _, items in ranks for item in items) == list(range(10))


def test_first_rank_past_the_last_gpu_is_refused(virtual, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(ds.DeviceUnavailableError, match="at most 4 ranks"):
        ds.local_device()
    assert ds.local_device(share=True) == ds.gpu(0)
