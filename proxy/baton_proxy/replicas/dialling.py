"""Keeps a link to every address that `--peer` names, and takes the links that others open."""

import asyncio
import logging
import os
import random
import ssl
import weakref
from collections.abc import Callable, Sequence

import httpx

from baton_proxy.fleet.discovery.dns import follow_name, is_named
from baton_proxy.loop.jobs import first_of, in_background, keep_running
from baton_proxy.replicas.link import Link
from baton_proxy.replicas.peers import TICK_SECS, Peers
from baton_proxy.upstream.endpoint import Endpoint, plain_url

logger = logging.getLogger(__name__)

_NOT_TRIED = "it has not answered yet"
_LOSS = (
    "it decides by itself. Until then each replica has its own queue, serves a team its whole "
    "limits, and knows only its own drains and requests"
)


class Dialler:
    def __init__(
        self, urls: Sequence[str], peers: Peers, keys: Callable[[], Sequence[bytes]]
    ) -> None:
        """Raises `ValueError` for a bad URL."""
        self._urls = [*dict.fromkeys(map(_read_url, urls))]
        self._peers, self._keys = peers, keys
        self.unreached = dict.fromkeys(self._urls, _NOT_TRIED)  # why, by URL
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._warning = ""  # as last logged

    @property
    def has_tried_all(self) -> bool:
        return _NOT_TRIED not in self.unreached.values()

    def warnings(self) -> list[str]:
        if self.unreached and not self._keys():
            return [f"This replica needs an --admin-key to be linked with its peers, so {_LOSS}."]
        problems = [
            f"The replica at {url} is not linked: {why}." for url, why in self.unreached.items()
        ]
        if problems and not self._peers.linked:
            problems.append(f"While this replica reaches no peer, {_LOSS}.")
        return problems

    def accept(self, transport: asyncio.Transport, offer: bytes) -> Link:
        self._links.add(link := Link(self._peers, self._keys))
        link.connection_made(transport)
        link.accept(offer)
        return link

    async def run(self) -> None:
        if self._urls and not self._keys():
            logger.info("without an --admin-key, this replica cannot be linked with any other")
        try:
            async with in_background(*(keep_running(self._follow, url) for url in self._urls)):
                while True:
                    await asyncio.sleep(TICK_SECS)
                    self._peers.tick()
                    self._look()
        finally:
            for peer in self._peers.linked.values():
                peer.flush()
            for link in [*self._links]:
                link.close("")

    def _look(self) -> None:
        for link in [*self._links]:
            link.check_key()
        if self.has_tried_all and (warning := " ".join(self.warnings())) != self._warning:
            self._warning = warning
            if warning and not self._peers.me.is_leaving:
                logger.warning("%s", warning)

    async def _follow(self, url: str) -> None:
        if not is_named(url):
            await self._keep_linked(Endpoint(url))
            return
        name, tasks = Endpoint(url).host, dict[str, asyncio.Task[None]]()

        def take(addresses: list[str]) -> None:
            self.unreached.pop(url, None)
            urls = {plain_url(str(httpx.URL(url).copy_with(host=each))) for each in addresses}
            for gone in tasks.keys() - urls:
                tasks.pop(gone).cancel()  # its link lasts for as long as the peer does
                self.unreached.pop(gone, None)
            for new in urls - tasks.keys():
                self.unreached[new] = _NOT_TRIED
                tasks[new] = asyncio.create_task(
                    keep_running(self._keep_linked, Endpoint(new, name))
                )

        try:
            await follow_name(name, take, lambda problem: self.unreached.update({url: problem}))
        finally:
            for task in tasks.values():
                task.cancel()

    async def _keep_linked(self, peer: Endpoint) -> None:
        while True:
            link = await self._dial(peer)
            while not (link.peer_id or link.closed.done()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            if link.peer_id:
                self.unreached.pop(peer.url, None)
                if link.peer_id == self._peers.me.id:
                    return
                while link.peer_id in self._peers.linked:  # noqa: ASYNC110
                    await asyncio.sleep(TICK_SECS / 4)
            else:
                self.unreached[peer.url] = link.closed.result()
            await asyncio.sleep(random.uniform(0.2, 1) * TICK_SECS)  # or both would dial at once

    async def _dial(self, peer: Endpoint) -> Link:
        self._links.add(link := Link(self._peers, self._keys))
        name = peer.server_name if peer.tls else None
        connecting = asyncio.ensure_future(
            asyncio.get_running_loop().create_connection(
                lambda: link,
                peer.host,
                peer.port,
                ssl=_tls() if name else None,
                server_hostname=name,
            )
        )
        try:
            await first_of(connecting, link.closed)
            if not connecting.done():
                link.close("it gave no answer")
            elif (error := connecting.exception()) is not None:
                link.close(_cause(error))
            else:
                link.dial(peer.authority)
        finally:
            connecting.cancel()
        return link


def _read_url(text: str) -> str:
    try:
        return plain_url(text)
    except ValueError:
        shown = "" if "@" in text else f" {text!r}"  # which may hold a password
        fix = "write it like http://10.0.0.5:9000"
        raise ValueError(f"--peer{shown} is not the URL of a replica; {fix}") from None


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno).lower()
    return str(error) or "it closed the connection"


def _tls() -> ssl.SSLContext:
    """Return a context that takes any certificate, since `Link` proves who is at the other end."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
