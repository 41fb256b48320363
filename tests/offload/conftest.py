import contextlib
import os

import pytest

from baton_deploy.launch.offload import NO_USAGE_REPORTS
from tests.offload.server import CacheServer
from tests.support.engines import started

os.environ.update(NO_USAGE_REPORTS)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("offload")


@pytest.fixture(scope="module")
def server(folder):
    with contextlib.ExitStack() as stack:
        yield started(stack, CacheServer(folder, "--offload-dir", folder))
