import os

import pytest
import uvloop
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}  # the loop that the proxy ships with


def pytest_configure(config):
    # Settings of the person who runs the tests must not reach the processes under test.
    for name in [name for name in os.environ if name.startswith("BATON_")]:
        del os.environ[name]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Quick tests first. The `full` ones come before the shared cluster takes its memory."""

    def order(item):
        return bool(item.get_closest_marker("engines")), not item.get_closest_marker("full")

    items.sort(key=order)
