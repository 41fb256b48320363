"""Holds an engine's address and its signs of progress, and normalises engine URLs."""

import functools
import ssl
import time

import httpx


class Endpoint:
    def __init__(self, url: str, name: str = "") -> None:
        self.move(url, name)
        self.progress_at = 0.0  # when it was last seen to do work
        self.held_legs = 0  # that are left unread, as their clients lag
        self.probes = 0  # for a token, which its metrics count among its requests
        self.token_at = 0.0  # when one of its streams last had a token

    def move(self, url: str, name: str = "") -> None:
        """Set the engine's address. `name` is the host name that resolved to `url`, if any."""
        parsed = _parse_url(url)
        self.tls = parsed.scheme == "https"
        self.host = parsed.raw_host.decode()
        self.port = parsed.port or (443 if self.tls else 80)
        self.netloc = parsed.netloc
        self.url = plain_url(url)
        named = parsed.copy_with(host=name) if name else parsed
        self.server_name = named.raw_host.decode()  # what its certificate must be made out to
        self.authority = named.netloc  # its Host header

    def note_progress(self) -> None:
        self.progress_at = time.monotonic()


@functools.cache
def tls_context(ca_file: str = "") -> ssl.SSLContext:
    """Build the TLS context for engines. It trusts `ca_file`, or else the system's store."""
    try:
        return ssl.create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise ValueError(f"cannot use --engine-ca-file {ca_file}: {error}") from None


@functools.lru_cache(maxsize=4096)
def plain_url(text: str) -> str:
    """Return the canonical form of an engine's URL. Raises `ValueError` if it is invalid."""
    url = _parse_url(text)
    return f"{url.scheme}://{url.netloc.decode()}"


def _parse_url(text: str) -> httpx.URL:
    """Parse a URL as people paste it: in quotes, no scheme, capitals, a trailing slash or /v1."""
    text = text.strip().strip("\"'")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise ValueError(f"{text!r} is not an engine URL: {error}") from None
    if url.userinfo:
        raise ValueError(f"the URL of engine {url.host} holds a password; use --engine-api-key")
    if (
        url.scheme not in ("http", "https")
        or not url.host
        or "%" in url.host
        or not 0 < (80 if url.port is None else url.port) < 65536
        or url.raw_path.rstrip(b"/") not in (b"", b"/v1")
    ):
        raise ValueError(f"{text!r} is not an engine URL; write it like http://10.0.0.5:8000")
    return url
