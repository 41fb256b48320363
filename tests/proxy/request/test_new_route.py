"""A new route is one file."""

import importlib
import sys

import pytest

from baton_proxy import dialects
from baton_proxy.dialects import table
from tests.support.stand_in import WITH_USAGE

NEW_ROUTE = """
from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.route import Route

class Poems(Route):
    limit_keys = ("max_lines",)

    def plan(self, body):
        return None

ROUTES = [Poems("/v1/poems", Choices)]
"""


@pytest.fixture
def with_new_route(tmp_path, monkeypatch):
    (tmp_path / "poems.py").write_text(NEW_ROUTE)
    monkeypatch.setattr(dialects, "__path__", [*dialects.__path__, str(tmp_path)])
    importlib.reload(table)
    yield
    monkeypatch.undo()
    del sys.modules["baton_proxy.dialects.poems"], dialects.poems
    importlib.reload(table)


async def test_one_new_file_is_a_route_that_splits(with_new_route, serve):
    cluster = await serve()
    response = await cluster.ask("/v1/poems", max_lines=14, **WITH_USAGE)
    (prefill,), (decode,) = cluster.prefill.seen, cluster.decode.seen
    assert (prefill.path, prefill.body["max_lines"]) == ("/v1/poems", 1)
    assert (decode.body["max_lines"], "baton" in decode.body["kv_transfer_params"]) == (14, True)
    assert '"cached_tokens":128' in response.text
