"""Decides which headers cross the proxy, in each direction."""

import os
import re

Headers = list[tuple[bytes, bytes]]

RANK_HEADER = b"x-data-parallel-rank"

_HOP_BY_HOP = {
    b"connection",
    b"content-length",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
# The client's keys are for the proxy alone, and the proxy must be able to read the answers.
_NOT_TO_ENGINES = _HOP_BY_HOP | {
    b"accept-encoding",
    b"authorization",
    b"content-encoding",
    b"expect",
    b"host",
    b"http2-settings",
    b"origin",
    b"x-api-key",
    RANK_HEADER,
}
# The proxy writes its own of these, and a `location` would name the engine.
_NOT_TO_CLIENTS = _HOP_BY_HOP | {
    b"cache-control",
    b"content-encoding",
    b"date",
    b"location",
    b"server",
    b"x-accel-buffering",
    b"x-request-id",
}


def new_request_id() -> bytes:
    """Make up a request id in the shape of vLLM's own."""
    return os.urandom(8).hex().encode()


def to_engine(headers: Headers, engine_key: str, needs_id: bool, new_id: bytes = b"") -> bytes:
    """Build the header lines of both legs. uvicorn's parser has already refused any line break."""
    lines = [b"%b: %b\r\n" % header for header in headers if header[0] not in _NOT_TO_ENGINES]
    lines.append(b"accept-encoding: identity\r\n")  # without the header, any would be allowed
    if engine_key:
        lines.append(b"authorization: Bearer %b\r\n" % engine_key.encode())
    if needs_id:  # first, since vLLM would take an empty header of the client's otherwise
        lines.insert(0, b"x-request-id: %b\r\n" % (new_id or new_request_id()))
    return b"".join(lines)


def with_id_suffix(lines: bytes, request_id: str, suffix: bytes) -> bytes:
    """Append `suffix` to the x-request-id header. If there is none, make it from `request_id`."""
    if given := re.search(rb"(?m)^x-request-id: [^\r]+", lines):
        return lines[: given.end()] + suffix + lines[given.end() :]
    own = request_id.encode() if re.fullmatch("[!-~]+", request_id) else new_request_id()
    return b"x-request-id: %b%b\r\n%b" % (own, suffix, lines)


def without_trace(headers: Headers) -> Headers:
    return [header for header in headers if header[0] not in (b"traceparent", b"tracestate")]


def to_client(headers: Headers) -> Headers:
    return [header for header in headers if header[0] not in _NOT_TO_CLIENTS]


def encodings(headers: Headers) -> list[str]:
    """List the encodings that a body is still in once its chunks are joined, innermost first."""
    names = (b"content-encoding", b"transfer-encoding")
    listed = b",".join(value for name in names for each, value in headers if each == name)
    words = listed.decode("latin-1").lower().replace(",", " ").split()
    return [word for word in words if word not in ("identity", "chunked")]
