"""One vLLM server, as this proxy replica sees it."""

import functools
import logging
import ssl
import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import httpx

from baton_connector.wire.address import Address
from baton_proxy.fleet.backlog import Backlog
from baton_proxy.fleet.workload import Workload

logger = logging.getLogger(__name__)

_MAX_CONTROL_ADDRESSES = 64
_MAX_ERRORS_IN_A_ROW = 3  # one or two may well be the requests' own
_MAX_SHUN_SECS = 30


class Role(str, Enum):
    PREFILL = "prefill"
    DECODE = "decode"


class Wait(NamedTuple):
    """A leg that is open on an engine."""

    since: float
    prompt_tokens: int  # what the engine may have to read before it answers
    is_last_chance: bool = False  # its request has lost a leg already


class Engine:
    def __init__(self, url: str, role: Role, name: str = "") -> None:
        self.role = role
        self.move(url, name)
        self.is_healthy = False
        self.is_draining = False
        self.on_lost: Sequence[Callable[[Engine], None]] = ()
        self.problem: str | None = "not probed yet"
        self.models = {}
        self.load = 0  # the requests of this replica that hold a place on it
        self.leases = 0  # of those that have had their prefill here, the ones still loading it
        self.work = Workload()
        self.backlog = Backlog()
        self.last_ticket: bytes | None = None  # None until it is known where to release leases
        # Where its tickets have pointed, oldest first. Each data-parallel rank has an address.
        self.control_addresses: dict[Address, None] = {}
        self.waits: dict[object, Wait] = {}  # by leg, oldest first
        self.progress_at = 0.0  # when it was last seen to do work
        self.shunned_until = 0.0  # until then it gets legs only if its whole pool is shunned
        self._errors_in_a_row = 0  # of legs without a ticket

    def move(self, url: str, name: str = "") -> None:
        """`name` is the host name that `url` is one address of, if it was found by one."""
        parsed = _parse_url(url)
        self.tls = parsed.scheme == "https"
        self.host = parsed.raw_host.decode()
        self.port = parsed.port or (443 if self.tls else 80)
        self.netloc = parsed.netloc
        self.url = plain_url(url)
        named = parsed.copy_with(host=name) if name else parsed
        self.server_name = named.raw_host.decode()  # what its certificate must be made out to
        self.authority = named.netloc  # its Host header

    @property
    def takes_requests(self) -> bool:
        return self.is_healthy and not self.is_draining

    @property
    def all_load(self) -> int:
        """In requests, with those of other replicas that its metrics show."""
        return self.load + self.work.others

    @property
    def is_idle(self) -> bool:
        """Whether no request of this replica would notice if it stopped."""
        return not (self.load or self.leases)

    @property
    def keeps_erring(self) -> bool:
        return self._errors_in_a_row >= _MAX_ERRORS_IN_A_ROW

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """Its `/v1/models`, by id."""
        return self._models

    @models.setter
    def models(self, cards: dict[str, dict[str, Any]]) -> None:
        self._models = cards
        sizes = (card.get("max_model_len") for card in cards.values())
        # The most that a prompt and its answer may come to, if it says.
        self.context_tokens = max((size for size in sizes if isinstance(size, int)), default=None)

    def note_progress(self) -> None:
        self.progress_at = time.monotonic()

    def note_answer(self) -> None:
        self._errors_in_a_row = 0
        self.note_progress()

    def note_error(self) -> None:
        self._errors_in_a_row += 1
        if self.keeps_erring:  # though it may pass every probe
            self.shun(min(self._errors_in_a_row, _MAX_SHUN_SECS))

    def note_ticket(self, ticket: bytes, address: Address | None) -> None:
        self.last_ticket = ticket
        if address is not None:
            self.control_addresses.pop(address, None)
            self.control_addresses[address] = None
            if len(self.control_addresses) > _MAX_CONTROL_ADDRESSES:
                del self.control_addresses[next(iter(self.control_addresses))]

    def shun(self, secs: float) -> None:
        self.shunned_until = time.monotonic() + secs

    def mark_healthy(self, models: dict[str, dict[str, Any]]) -> None:
        if not self.is_healthy:
            logger.info("%s engine %s is ready", self.role.value, self.url)
        self.is_healthy, self.problem, self.models = True, None, models

    def mark_unhealthy(self, problem: str) -> None:
        if problem != self.problem:
            level = logging.WARNING if self.is_healthy else logging.INFO
            logger.log(level, "%s engine %s is out: %s", self.role.value, self.url, problem)
        # It may come back as a new process, with a new control port, cache and weights.
        was_healthy = self.is_healthy
        self.is_healthy, self.problem, self.last_ticket = False, problem, None
        self.work.reset()
        for listener in self.on_lost if was_healthy else ():
            listener(self)


@functools.cache
def tls_context(ca_file: str = "") -> ssl.SSLContext:
    """For `https` engines. Without a file: the system's trust store, or `SSL_CERT_FILE`."""
    try:
        return ssl.create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise ValueError(f"cannot use --engine-ca-file {ca_file}: {error}") from None


@functools.lru_cache(maxsize=4096)
def plain_url(text: str) -> str:
    """The one spelling of an engine's URL. Raises `ValueError` if it is none."""
    url = _parse_url(text)
    return f"{url.scheme}://{url.netloc.decode()}"


def _parse_url(text: str) -> httpx.URL:
    """Accept what people paste: no scheme, capitals, a trailing slash, an OpenAI base URL."""
    text = text.strip()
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
