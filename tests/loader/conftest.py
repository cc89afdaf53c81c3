"""These tests fork on purpose, in a process that has threads."""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore:.*fork.*deadlock"))
