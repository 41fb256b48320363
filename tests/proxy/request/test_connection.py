"""The leg client's reading of HTTP, against h11's, wherever the bytes are split or cut off."""

import h11
import pytest

from baton_proxy.upstream.connection import Connection, LegError, read_all

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
ANSWERS = {
    "length": OK + b"Content-Type:  application/json\r\nContent-Length: 7\r\n\r\n{\r\n\r\n }",
    "empty": OK + b"content-length: 0\r\n\r\n",
    "no content": b"HTTP/1.1 204 No Content\r\n\r\n",
    "chunked": OK + b"A: 1\r\nA: 2\r\n" + CHUNKED + b"3\r\nabc\r\nA\r\n0\r\n\r\n56789\r\n0\r\n\r\n",
    "trailer": OK + CHUNKED + b"1;ext=1\r\na\r\n0\r\nLate: yes\r\n\r\n",
    "early hints": b"HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" + OK + b"content-length: 1\r\n\r\na",
    "closing": b"HTTP/1.1 503 Busy\r\nconnection: close\r\ncontent-length: 2\r\n\r\nno",
    "until closed": b"HTTP/1.0 200 OK\r\nA: 1\r\n\r\nto the end",
}


class Transport:
    is_aborted = False

    def writelines(self, parts):
        pass

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self.is_aborted

    def abort(self):
        self.is_aborted = True


def by_h11(data):
    """Status, headers, body and whether the connection can be used again; None if unfinished."""
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="POST", target="/", headers=[("host", "engine")]))
    parser.send(h11.EndOfMessage())
    parser.receive_data(data)
    body = b""
    try:
        while not isinstance(item := parser.next_event(), h11.EndOfMessage):
            if item is h11.NEED_DATA:
                parser.receive_data(b"")
            elif isinstance(item, h11.Response):
                head = item
            elif isinstance(item, h11.Data):
                body += item.data
    except h11.RemoteProtocolError:
        return None
    return head.status_code, list(head.headers), body, parser.their_state is h11.DONE


async def by_ours(*parts):
    idle = []
    connection = Connection(idle.append, lambda _: None)
    connection.connection_made(Transport())
    answer = connection.request(b"", b"")
    for part in filter(None, parts):
        connection.data_received(part)
    is_reusable = bool(idle) and not connection.transport.is_aborted
    connection.connection_lost(None)
    try:
        await answer.head()
        return answer.status, answer.headers, await read_all(answer), is_reusable
    except LegError:
        return None


@pytest.mark.parametrize("name", ANSWERS)
async def test_every_split_reads_as_h11_does(name):
    data = ANSWERS[name]
    expected = by_h11(data)
    assert expected is not None
    for at in range(len(data)):
        assert await by_ours(data[:at], data[at:]) == expected
    assert await by_ours(*(bytes([byte]) for byte in data)) == expected


@pytest.mark.parametrize("name", ANSWERS)
async def test_every_cut_is_an_error_where_it_is_for_h11(name):
    for at in range(len(ANSWERS[name])):
        assert await by_ours(ANSWERS[name][:at]) == by_h11(ANSWERS[name][:at])


@pytest.mark.parametrize("extra", [b"junk", ANSWERS["empty"], b"HTTP/1.1 20"])
async def test_bytes_after_an_answer_retire_the_connection(extra):
    whole = ANSWERS["length"]
    for parts in ([whole + extra], [whole, extra]):
        assert await by_ours(*parts) == (*by_h11(whole)[:3], False)
