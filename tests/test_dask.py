"""Real clusters on loopback, each in a process of its own."""

import pytest

from support import installed, need_simulator, python

CLUSTER = """
        import os, threading, warnings, distributed, devicestack as ds
        from devicestack.dask import DevicePlugin
        from support import children

        def start(**options):
            cluster = distributed.LocalCluster(
                host="127.0.0.1", protocol="tcp", dashboard_address=None, threads_per_worker=2,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                worker_dashboard_address=None, **options,
            )
            return cluster, distributed.Client(cluster)

        def on_every_thread(client):
            def look(name):
                together = vars(distributed.get_worker()).setdefault(name, threading.Barrier(2))
                together.wait(60)
                return children.placement()
            workers = list(client.nthreads())
            jobs = [client.map(look, ["barrier"] * 2, workers=[w], pure=False) for w in workers]
            return dict(zip(workers, map(set, client.gather(jobs))))
"""


@pytest.fixture(autouse=True)
def needs_distributed():
    installed("distributed")


def test_workers_spread_over_gpus_even_after_a_restart():
    need_simulator()
    script = """
        def report():
            placed, contexts = on_every_thread(client), client.run(children.contexts)
            assert all(placed[w] == {(g, g)} for w, (g,) in contexts.items()), (placed, contexts)
            print(sorted(gpu for (gpu,) in contexts.values()))
            return contexts

        cluster, client = start(n_workers=3, preload=["import support; support.simulate(4)"])
        with cluster, client:
            client.register_plugin(DevicePlugin())
            victim = next(worker for worker, gpus in report().items() if gpus == [1])
            os.kill(client.run(os.getpid)[victim], 9)
            while victim in client.nthreads():
                pass
            client.wait_for_workers(3)
            report()
            cluster.scale(5)
            client.wait_for_workers(5)
            report()
    """
    assert python(CLUSTER + script, timeout=170).splitlines() == ["[0, 1, 2]"] * 2 + [
        "[0, 0, 1, 2, 3]"
    ]


@pytest.mark.parametrize("hooks", ["1", "0"])
def test_workers_that_share_a_process(hooks):
    script = """
        cluster, client = start(n_workers=2, processes=False)
        with cluster, client:
            client.register_plugin(DevicePlugin())
            print(sorted(map(list, on_every_thread(client).values())))
    """
    assert python(CLUSTER + script, gpus=2, DEVICESTACK_HOOKS=hooks) == "[[(0, 0)], [(1, 1)]]"


def test_without_a_gpu_it_says_so_once():
    script = """
        cluster, client = start(n_workers=2)
        with cluster, client:
            shown = threading.Event()
            warnings.showwarning = lambda text, *rest: "DevicePlugin" in str(text) and shown.set()
            client.register_plugin(DevicePlugin())
            devices = client.map(ds.get_device, [None] * 4, pure=False)
            print(set(client.gather(devices)), shown.wait(60), len(client.get_events("warn")))
    """
    assert python(CLUSTER + script, CUDA_VISIBLE_DEVICES="") == "{<Device cpu>} True 1"
