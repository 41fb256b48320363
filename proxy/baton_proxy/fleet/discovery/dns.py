"""Discovers the engines behind a host name, one for each of its addresses."""

import asyncio
import contextlib
import ipaddress
import socket
import threading
from collections.abc import Callable

import httpx

from baton_proxy.fleet.engine import Pool
from baton_proxy.fleet.membership import Membership, Sighting
from baton_proxy.upstream.endpoint import plain_url

_INTERVAL_SECS = 1.0
_SLOW_SECS = 5.0

_Answer = list[str] | Exception


def is_named(url: str) -> bool:
    try:
        ipaddress.ip_address(httpx.URL(plain_url(url)).host)
    except ValueError:
        return True
    return False


class NameWatch:
    """Resolves one host name. Once it has had several addresses, its engines go by address."""

    def __init__(self, membership: Membership, role: Pool, url: str) -> None:
        self._membership = membership
        self._named = Sighting(role, plain_url(url))
        self._url = httpx.URL(self._named.url)
        self._name = self._url.raw_host.decode()
        self.source = f"DNS for {role.value} {self._named.url}"
        self._sightings = [self._named]
        self._addresses: list[str] = []
        membership.report(self.source, self._sightings)

    async def run(self) -> None:
        await follow_name(self._name, self._take, self._complain)

    def _take(self, answer: list[str]) -> None:
        if self._sightings != [self._named]:
            self._sightings = [self._at(address) for address in answer]
        elif len(answer) > 1:
            # The engine that is in service lives on as the address that it has been dialled at.
            heir = next((address for address in self._addresses if address in answer), answer[0])
            self._sightings = [self._at(address, address == heir) for address in answer]
        self._addresses = answer
        self._membership.report(self.source, self._sightings)

    def _at(self, address: str, is_heir: bool = False) -> Sighting:
        url, was = self._url.copy_with(host=address), self._named.url if is_heir else ""
        return Sighting(self._named.role, str(url), self._name, was)

    def _complain(self, problem: str) -> None:
        self._membership.complain(self.source, problem)


async def follow_name(
    name: str, take: Callable[[list[str]], None], complain: Callable[[str], None]
) -> None:
    """Resolve a name again and again, and pass on its addresses or why it has none."""
    loop, stop, head = asyncio.get_running_loop(), threading.Event(), f"cannot resolve {name}"
    answers: asyncio.Queue[_Answer] = asyncio.Queue()

    def tell(answer: _Answer) -> None:
        with contextlib.suppress(RuntimeError):  # the look-up has outlasted the loop
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    # A look-up cannot be cancelled. In the loop's few threads a slow one would hold up those of the
    # legs, and in any executor the proxy's exit.
    threading.Thread(target=_keep_looking_up, args=(name, tell, stop), daemon=True).start()
    try:
        while True:
            alarm = loop.call_later(_INTERVAL_SECS + _SLOW_SECS, complain, f"{head}: no answer")
            try:
                answer = await answers.get()
            finally:
                alarm.cancel()
            if isinstance(answer, Exception) or not answer:
                complain(f"{head}: {answer or 'it has no address'}")
            else:
                take(answer)
    finally:
        stop.set()


def _keep_looking_up(name: str, tell: Callable[[_Answer], None], stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            tell(look_up(name))
        except (OSError, UnicodeError) as error:
            tell(error)
        stop.wait(_INTERVAL_SECS)


def look_up(name: str) -> list[str]:
    """Resolve a name to IPv4, vLLM's default, or else IPv6: both would count a server twice."""
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    ipv4 = [where[0] for family, *_, where in found if family == socket.AF_INET]
    # A link-local address needs its interface, which an engine's URL cannot hold.
    ipv6 = [where[0] for family, *_, where in found if family == socket.AF_INET6 and not where[-1]]
    return list(dict.fromkeys(map(str, ipv4 or ipv6)))
