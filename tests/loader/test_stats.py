"""`.stats`, and its advice."""

import os
import re
import sys
import threading

import pytest

from devicestack import DeviceLoader
from devicestack._loader.delivery.stats import Stats
from devicestack._loader.plan import Where


def pause(value):
    threading.Event().wait(0.01)
    return value


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("step", ["reading", "transforming", "collating"])
def test_time_is_counted_for_the_step_that_took_it(step, workers):
    options = {
        "reading": {"source": map(pause, range(4))},
        "transforming": {"source": range(4), "transform": pause},
        "collating": {"source": range(4), "collate": pause},
    }
    loader = DeviceLoader(**options[step], workers=workers, thread_safe=True)
    list(loader)
    stats = loader.stats
    assert stats.loading >= getattr(stats, step) >= 0.04
    assert stats.elapsed >= stats.waiting > 0 < stats.cpu < stats.loading


@pytest.mark.parametrize(
    ("figures", "advice"),
    [
        ({"waiting": 1}, "Loading keeps up"),
        ({"waiting": 3, "copying": 5}, "The GPU or the copy"),
        ({"_workers": 1, "cpu": 9}, "above all the source. Add workers"),
        ({"cpu": 1}, "Add workers"),
        ({"cpu": 39}, "Add workers"),
        ({"cpu": 10, "transforming": 50}, "transform. The GIL holds.*processes=True"),
        ({"cpu": 10, "_where": Where.PROCESSES}, "Add workers"),
        ({"cpu": 78}, "all 8 cores busy"),
        ({"_where": Where.ONE_THREAD}, "one thread.*processes=True.*thread_safe=True"),
        ({"_one_reader": True}, "One thread reads.*transform="),
    ],
    ids=str,
)
def test_advice(figures, advice, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: True, raising=False)
    usual = {"batches": 1, "elapsed": 10, "waiting": 9, "reading": 40, "_workers": 4}
    usual["_where"] = Where.THREADS
    assert re.search(advice, str(Stats(**usual | figures)))
