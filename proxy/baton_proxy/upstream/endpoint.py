"""Holds an engine's address and its signs of progress, and normalises engine URLs."""

import functools
import re
import ssl
import time

import httpx

from baton_proxy.formats.headers import RANK_HEADER

_WITH_RANK = re.compile(r"""(.+)@([0-9]{1,4})/?["']?\s*""")


class Endpoint:
    """A server or, if its URL ends like `@1`, one of the data-parallel ranks behind its port."""

    def __init__(self, url: str, name: str = "") -> None:
        self.move(url, name)
        self.progress_at = 0.0  # when it was last seen to do work
        self.held_legs = 0  # that are left unread, as their clients lag
        self.probes = 0  # for a token, which its metrics count among its requests
        self.token_at = 0.0  # when one of its streams last had a token

    def move(self, url: str, name: str = "") -> None:
        """Set the engine's address. `name` is the host name that resolved to `url`, if any."""
        self.server_url, self.dp_rank = split_rank(url)
        parsed = _parse_url(self.server_url)
        self.tls = parsed.scheme == "https"
        self.host = parsed.raw_host.decode()
        self.port = parsed.port or (443 if self.tls else 80)
        self.netloc = parsed.netloc
        self.url = rank_url(self.server_url, self.dp_rank)
        named = parsed.copy_with(host=name) if name else parsed
        self.server_name = named.raw_host.decode()  # what its certificate must be made out to
        self.authority = named.netloc  # its Host header
        self.rank_line = (
            b"" if self.dp_rank is None else b"%b: %d\r\n" % (RANK_HEADER, self.dp_rank)
        )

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


def rank_url(server_url: str, rank: int | None) -> str:
    """Name a data-parallel rank as vllm-router does."""
    return server_url if rank is None else f"{server_url}@{rank}"


def split_rank(text: str) -> tuple[str, int | None]:
    """Return the canonical URL of a server, and the rank that `text` names, if any."""
    found = _WITH_RANK.fullmatch(text)
    return (plain_url(found[1]), int(found[2])) if found else (plain_url(text), None)


def plain_engine_url(text: str) -> str:
    """Return the canonical form of a URL that may name a rank."""
    return rank_url(*split_rank(text))


def covers(named: str, url: str) -> bool:
    """Whether a canonical URL names the engine at `url`, or the server that it is a rank of."""
    return named in (url, url.partition("@")[0])


def _parse_url(text: str) -> httpx.URL:
    """Parse a URL as people paste it: in quotes, no scheme, capitals, a trailing slash or /v1."""
    text = text.strip().strip("\"'")
    if found := _WITH_RANK.fullmatch(text):
        raise ValueError(f"a URL ends in @{found[2]}; name the server, and its ranks are found")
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
