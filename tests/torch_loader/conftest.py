"""These tests fork in a process that has threads, and may have more workers than cores."""

import multiprocessing

import pytest

from support import need


def pytest_itemcollected(item):
    for text in (".*fork.*", "This DataLoader will create", ".*no accelerator is found"):
        item.add_marker(pytest.mark.filterwarnings(f"ignore:{text}"))


@pytest.fixture(autouse=True)
def fork_by_default():
    """Python 3.14 has another default, which could not run these tests' local functions."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(scope="session")
def torch():
    return need("torch")


@pytest.fixture(scope="session")
def data(torch):
    return need("support.torch_data")


@pytest.fixture(scope="session")
def DataLoader(torch):
    return need("devicestack.torch").DataLoader
