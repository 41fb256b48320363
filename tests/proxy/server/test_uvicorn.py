"""The private parts of uvicorn are as `server/uvicorn_parts.py` takes them to be."""

import ast
import asyncio
import inspect
from importlib.metadata import version
from pathlib import Path

import pytest
import uvicorn
from packaging.requirements import Requirement
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

import baton_proxy
from baton_proxy.server import uvicorn_parts
from baton_proxy.server.uvicorn_parts import hold_head, outlet

ROOT = Path(baton_proxy.__file__).parents[2]
START = {"type": "http.response.start", "status": 200}
OURS = uvicorn_parts.limited_protocol(1 << 16, 60, 0)


class Transport:
    def __init__(self):
        self.writes, self.is_reading = [], True
        self.write = self.writes.append

    def get_extra_info(self, name, default=None):
        return default

    def is_closing(self):
        return False

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True

    def close(self):
        pass


@pytest.fixture
async def request_in_hand():
    """Our protocol, its transport and the ASGI arguments, once the head of a request is in."""
    given = asyncio.get_running_loop().create_future()

    async def app(scope, receive, send):
        given.set_result((scope, receive, send))
        await asyncio.Event().wait()

    config = uvicorn.Config(app, log_config=None, access_log=False, proxy_headers=False, ws="none")
    protocol = OURS(config=config, server_state=(state := ServerState()), app_state={})
    protocol.connection_made(transport := Transport())
    protocol.data_received(b"POST /path HTTP/1.1\r\ncontent-length: 999999\r\n\r\n")
    yield protocol, transport, *await given
    protocol.connection_lost(None)
    for task in state.tasks:
        task.cancel()


def test_every_method_that_we_replace_is_uvicorns_with_the_same_arguments():
    ours = {name: value for name, value in vars(OURS.func).items() if not name.startswith("_")}
    assert len(ours) == 6
    for name, method in ours.items():
        theirs = vars(HttpToolsProtocol)[name]
        assert list(inspect.signature(method).parameters) == list(
            inspect.signature(theirs).parameters
        )


async def test_the_protocol_has_the_state_that_the_limits_read(request_in_hand):
    protocol, transport, scope, receive, _ = request_in_hand
    assert (protocol.url, protocol.headers) == (b"/path", [(b"content-length", b"999999")])
    assert (protocol.scope, protocol.transport, list(protocol.pipeline)) == (scope, transport, [])
    assert protocol.loop is asyncio.get_running_loop()
    cycle = protocol.cycle
    assert (cycle.response_started, cycle.response_complete, cycle.disconnected) == (False,) * 3
    waiting = asyncio.create_task(receive())
    await asyncio.sleep(0)
    cycle.disconnected = True
    cycle.message_event.set()
    assert await waiting == {"type": "http.disconnect"}


async def test_watching_for_a_client_to_leave_resumes_reading(request_in_hand):
    protocol, transport, scope, *_ = request_in_hand
    protocol.data_received(b"a" * 100_000)
    assert not transport.is_reading
    scope[uvicorn_parts.ON_LEAVING](lambda: None)
    assert transport.is_reading


async def test_a_head_is_one_write_and_goes_with_the_first_bytes(request_in_hand):
    _, transport, _, _, send = request_in_hand
    hold_head(send)
    await send(START)
    assert transport.writes == []
    await send({"type": "http.response.body", "body": b"abc", "more_body": True})
    (written,) = transport.writes
    assert written.startswith(b"HTTP/1.1 200 ") and written.endswith(b"\r\n\r\n3\r\nabc\r\n")


async def test_an_outlet_is_the_transport_to_which_uvicorn_writes_chunks(request_in_hand):
    protocol, transport, _, _, send = request_in_hand
    protocol.data_received(b"a" * 999_999)
    hold_head(send)
    await send(START)
    await send({"type": "http.response.body", "body": b"a" * 26, "more_body": True})
    assert outlet(send) is transport
    assert transport.writes[0].endswith(b"\r\n\r\n1a\r\n%b\r\n" % (b"a" * 26))


def test_no_other_file_imports_from_inside_uvicorn():
    def reaches_inside(path):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        return any(name.startswith("uvicorn.") for name in filter(None, names))

    files = [path for path in ROOT.glob("*/baton_*/**/*.py") if reaches_inside(path)]
    assert files == [Path(uvicorn_parts.__file__)]


def test_the_version_has_an_upper_bound():
    (line,) = [x for x in (ROOT / "pyproject.toml").read_text().split('"') if "uvicorn>" in x]
    major, minor, *_ = map(int, version("uvicorn").split("."))
    allowed = Requirement(line).specifier
    assert version("uvicorn") in allowed
    assert f"{major + 1}.{minor}" not in allowed
