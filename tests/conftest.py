import gc
import importlib.util
import os
from pathlib import Path

import pytest
import uvloop
from hypothesis import settings

from tests import clock
from tests.marks import ROOT, group_of, imports_vllm, marks_of, uses_shared_cluster

pytest.register_assert_rewrite("tests.support")
clock.install()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("virtual_time"):
        return {"virtual": clock.VirtualTimeLoop}
    return {"uvloop": uvloop.new_event_loop}  # the loop that the proxy ships with


def pytest_addoption(parser):
    parser.addoption("--without-vllm", action="store_true", help="leave out files that import it")


def pytest_configure(config):
    # Settings of the person who runs the tests must not reach the processes under test.
    for name in [name for name in os.environ if name.startswith("BATON_")]:
        del os.environ[name]
    # vLLM takes 15 s to inspect a model's class, and one release overwrites another's findings.
    packages = Path(importlib.util.find_spec("vllm").origin).parents[1]
    os.environ["VLLM_CACHE_ROOT"] = str(packages / ".vllm-cache")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays, so the collector need not walk it, now or during the tests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    path = collection_path / "conftest.py" if collection_path.is_dir() else collection_path
    if config.getoption("--without-vllm") and path.suffix == ".py" and path.exists():
        return imports_vllm(path) or None
    return None


def pytest_itemcollected(item):
    for name in marks_of(item):
        item.add_marker(name)
    if group := group_of(item):
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Quick tests first, then the shared cluster's in one run. The last kills an engine."""

    def order(item):
        has_engines = bool(item.get_closest_marker("engines"))
        return has_engines, uses_shared_cluster(item), item.path.stem == "test_deaths"

    items.sort(key=order)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Engines on tiny models start in half the time. The others start as users' engines do."""
    with pytest.MonkeyPatch.context() as patch:
        if (
            item.get_closest_marker("engines")
            and item.path.parent.name in ("cluster", "models", "offload")
            and not uses_shared_cluster(item)
        ):
            patch.setenv("PYTHONPATH", str(ROOT / "tests/support/forking"), prepend=os.pathsep)
            patch.setenv("OMP_NUM_THREADS", "1")  # OpenMP's threads do not survive a fork
        return (yield)
