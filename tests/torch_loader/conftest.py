"""These tests fork in a process that has threads, and may have more workers than cores."""

import pytest

from support import need


def pytest_itemcollected(item):
    for text in (".*fork.*", "This DataLoader will create", ".*no accelerator is found"):
        item.add_marker(pytest.mark.filterwarnings(f"ignore:{text}"))


@pytest.fixture(scope="session")
def torch():
    return need("torch")


@pytest.fixture(scope="session")
def data(torch):
    return need("support.torch_data")


@pytest.fixture(scope="session")
def DataLoader(torch):
    return need("devicestack.torch").DataLoader
