import contextlib
import os

import pytest

from baton_deploy.launch.offload import NO_USAGE_REPORTS
from tests.offload.server import GUARDED, CacheServer
from tests.support.engines import started
from tests.support.scheduled import ScheduledEngine

os.environ.update(NO_USAGE_REPORTS)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("offload")


@pytest.fixture(scope="package")
def cache_server(folder):
    with contextlib.ExitStack() as stack:
        yield started(stack, CacheServer(folder, "--offload-dir", folder))


@pytest.fixture
def plain(stack):
    return lambda *args, **options: stack.enter_context(
        contextlib.closing(ScheduledEngine(*args, **options))
    )


@pytest.fixture
def engine(plain, cache_server):
    def start(order="after", module=GUARDED, lmcache=(), role="kv_producer", **options):
        entry = cache_server.entry(module, **dict(lmcache))
        return plain(role, **{order: [entry]}, **options)

    return start
