"""`devicestack.torch.DataLoader` against PyTorch's and torchdata's, on the CPU.

Each has the same arguments: batches of 32, and 2 persistent workers. The loop reads one number from
every page of each batch, because memory that nobody reads would flatter shared memory.

Targets, in times `DataLoader`'s rate, as a limit and an aim: JPEGs 1.1 and 1.5; pure Python 0.95
and 1.3; 600 KB samples 4 and 10; small tensors 3 and 6; no workers 0.97 and 1. Peak memory must
stay within 1.25 times `DataLoader`'s.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from .harness import call, optional, race, report, size
from .loader_work import BATCH, Dataset, jpeg_loading


def loaders():
    found = {
        "DataLoader": optional("torch.utils.data").DataLoader,
        "devicestack.torch": optional("devicestack.torch").DataLoader,
    }
    if stateful := optional("torchdata.stateful_dataloader"):
        found["torchdata's StatefulDataLoader"] = stateful.StatefulDataLoader
    return found


def build(kind, source, workers):
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    return kind(source, BATCH, num_workers=workers, **options)


def compare(title, source, workers=2, rounds=11):
    def one_epoch(loader):
        assert sum(x.view(-1)[::1024].sum().numel() for x, _ in loader) == len(source) // BATCH

    built = {name: build(kind, source, workers) for name, kind in loaders().items()}
    times = race({name: call(lambda x=x: one_epoch(x)) for name, x in built.items()}, rounds)
    each = {name: [one / len(source) for one in found] for name, found in times.items()}
    report(f"{title}, for each sample", each, "us", speed=True)


def jpegs():
    compare(
        "A 500 x 375 JPEG decoded, cropped and resized",
        Dataset(BATCH * size(16, 2), jpeg_loading()),
    )


def pure_python():
    torch, words = optional("torch"), [f"w{number}" for number in range(4000)]
    tokens = {word: number for number, word in enumerate(words)}

    def load(index):
        return torch.tensor([tokens[word.lower()] for word in words]), index

    compare("Pure Python: 4,000 words turned into tokens", Dataset(BATCH * size(40, 2), load))


def large(count):
    stock = optional("torch").rand(32, 3, 224, 224)
    return Dataset(BATCH * size(count, 2), lambda index: (stock[index % 32], 1))


def large_samples():
    compare("600 KB samples that cost nothing", large(60))


def small():
    images = optional("torch").rand(BATCH * size(500, 2), 1, 28, 28)
    return Dataset(len(images), lambda index: (images[index], index % 10))


def small_tensors():
    compare("A 1 x 28 x 28 tensor and a label", small())


def no_workers():
    compare("The same with num_workers=0", small(), workers=0, rounds=31)


def memory_in_use():
    """The bytes of this process and its workers. Shared memory counts once, mapped or not."""
    total, files = 0, {}
    for pid in (os.getpid(), *(child.pid for child in multiprocessing.active_children())):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        total += next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) << 10
        for entry in os.scandir(f"/proc/{pid}/fd"):
            try:
                if os.readlink(entry).startswith(("/dev/shm/torch", "/memfd:")):
                    found = os.stat(entry)
                    files[found.st_dev, found.st_ino] = found.st_blocks * 512
            except OSError:  # it has just been closed
                pass
    return total + sum(files.values())


def print_peak(name, workers, step_seconds):
    """Runs in a process of its own."""
    stock = large(1)
    source = Dataset(BATCH * size(30, 2), lambda index: (stock[index][0] + 1, 1))
    loader, peaks, done = build(loaders()[name], source, workers), [], threading.Event()
    running = iter(loader)

    def watch():
        while not done.wait(0.01):
            peaks.append(memory_in_use())

    (watcher := threading.Thread(target=watch)).start()
    for _ in (*(time.sleep(step_seconds) for _ in running), *(None for _ in loader)):
        pass
    done.set()
    watcher.join()
    print(max(peaks, default=memory_in_use()))


def memory():
    print("\nPeak memory with 600 KB samples, shared memory included (lower is better)")
    for workers, step_seconds in size([(2, 0), (2, 0.06), (8, 0.06)], [(2, 0)]):
        peaks = []
        for name in ("DataLoader", "devicestack.torch"):
            code = f"from {__spec__.name} import *; print_peak({name!r}, {workers}, {step_seconds})"
            peaks.append(int(subprocess.check_output([sys.executable, "-Wignore", "-c", code])))
        setting = f"{workers} workers, steps of {step_seconds * 1000:.0f} ms"
        print(f"  {setting:40}{peaks[1] >> 20:10} MB{peaks[1] / peaks[0]:8.2f}x", flush=True)


def main(names):
    if optional("torch") is None:
        print("\ndevicestack.torch.DataLoader was not timed: PyTorch is not installed")
        return
    optional("torch").set_num_threads(1)
    rows = [jpegs] if optional("PIL") else []
    for row in (*rows, pure_python, large_samples, small_tensors, no_workers, memory):
        if row.__name__ in names or not names:
            row()


if __name__ == "__main__":
    main(sys.argv[1:])
