"""Discovers engines among Kubernetes pods: lists them, watches, and lists again on any error.

The library signs in and carries the calls. Its own watch loop is not used, since that can neither
notice a connection that has died in silence nor tell which pods went while it was away.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from itertools import count, takewhile
from typing import Any

import msgspec
from kubernetes_asyncio.client import ApiClient, CoreV1Api

from baton_connector.wire.address import Address
from baton_proxy.fleet.discovery.credentials import Credentials, explain
from baton_proxy.fleet.engine import Pool
from baton_proxy.fleet.membership import Membership, Sighting

logger = logging.getLogger(__name__)

DRAIN_ANNOTATION = "baton/drain"

# A quiet watch and a dead one look alike, so the server is asked to end each one soon. It sends a
# bookmark 2 s before the end: a shorter watch would get none, and its version would grow stale.
_WATCH_SECS = 3
_SILENCE_SECS = 3.5
_CONNECT_SECS = 2.0
_LIST_SECS = 15.0  # on a connection that has only just been made
_RETRY_SECS = 1.0
_RELIST_SECS = 300.0  # a server that was restored from a backup says nothing of it to a watch


# Only the fields that matter. The library's own models would take a slow walk through all of them.
class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}


class _Condition(msgspec.Struct):
    type: str
    status: str


class _PodStatus(msgspec.Struct):
    ip: str = msgspec.field(default="", name="podIP")
    conditions: list[_Condition] = []


class _Port(msgspec.Struct, rename="camel"):
    container_port: int


class _Container(msgspec.Struct):
    ports: list[_Port] = []


class _PodSpec(msgspec.Struct):
    containers: list[_Container] | None = None


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _PodSpec = msgspec.field(default_factory=_PodSpec)
    status: _PodStatus = msgspec.field(default_factory=_PodStatus)

    @property
    def is_engine(self) -> bool:
        drain = self.metadata.annotations.get(DRAIN_ANNOTATION, "false")
        return (
            bool(self.status.ip)
            and _Condition("Ready", "True") in self.status.conditions
            and self.metadata.deletion_timestamp is None
            and drain.strip().lower() in ("false", "no", "off", "0")
        )

    def engine_ports(self, first: int) -> list[int]:
        """Return `first`, and its container's ports that count up from it: one for each rank."""
        listed = ({port.container_port for port in c.ports} for c in self.spec.containers or ())
        ports = next((each for each in listed if first in each), {first})
        return [*takewhile(ports.__contains__, count(first))]


class _PodList(msgspec.Struct):
    metadata: _Metadata
    items: list[_Pod] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _RefusedError(Exception):
    def __init__(self, status: int | None, body: bytes) -> None:
        try:
            fields = msgspec.json.decode(body)
            status, message = fields["code"], fields["message"]
        except (msgspec.DecodeError, KeyError, TypeError):  # from something in between
            message = body[:200].decode(errors="replace")
        hint = "; the proxy needs a Role with list and watch on pods" if status == 403 else ""
        super().__init__(f"the API server answered {status}: {message}{hint}")


class PodWatch:
    """Watches the pods of one pool, and reports those that are ready."""

    def __init__(
        self,
        membership: Membership,
        credentials: Credentials,
        namespace: str,
        role: Pool,
        selector: str,
        port: int,
    ) -> None:
        self._membership = membership
        self._credentials = credentials
        self._namespace = namespace
        self._role = role
        self._selector = selector
        self._port = port
        self._source = f"Kubernetes {role.value} pods ({selector} in {namespace})"
        self._pods: dict[str, _Pod] = {}
        self._version = ""
        self._counts: tuple[int, int] | None = None
        self._problem = ""  # it stands until a watch is accepted, as a list alone may be allowed
        self._is_watching = False

    async def run(self) -> None:
        while True:
            self._is_watching = False
            async with _at_least(_RETRY_SECS):
                try:
                    await self._follow()
                except Exception as error:  # a plug-in, TLS, HTTP or JSON: none may end the watch
                    if self._is_watching:  # routine: a version or a token has expired
                        logger.info("%s: listing again: %s", self._source, explain(error))
                    else:
                        self._problem = f"cannot follow them: {explain(error)}"
                        self._membership.complain(self._source, self._problem)

    async def _follow(self) -> None:
        async with ApiClient(await self._credentials.load()) as client:
            api, until = CoreV1Api(client), time.monotonic() + _RELIST_SECS
            async with self._ask(api, _LIST_SECS) as response:
                listed = msgspec.json.decode(await response.read(), type=_PodList)
            self._pods = {pod.metadata.name: pod for pod in listed.items or ()}
            self._version = listed.metadata.resource_version
            self._report()
            while time.monotonic() < until:
                async with _at_least(_RETRY_SECS):
                    await self._watch(api)

    async def _watch(self, api: CoreV1Api) -> None:
        async with self._ask(
            api,
            _SILENCE_SECS,
            watch=True,
            resource_version=self._version,
            allow_watch_bookmarks=True,
            timeout_seconds=_WATCH_SECS,
        ) as response:
            self._is_watching, self._problem = True, ""
            self._report()
            async for line in response.content:
                self._apply(msgspec.json.decode(line, type=_Event))

    @contextlib.asynccontextmanager
    async def _ask(self, api: CoreV1Api, silence_secs: float, **query: Any) -> AsyncIterator[Any]:
        """List or watch the pods, and yield aiohttp's response with its body unread."""
        query |= {"_preload_content": False, "_request_timeout": (_CONNECT_SECS, silence_secs)}
        response: Any = await api.list_namespaced_pod(
            self._namespace, label_selector=self._selector, **query
        )
        async with response:
            if response.status != 200:
                raise _RefusedError(response.status, await response.read())
            yield response

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise _RefusedError(None, bytes(event.object))
        pod = msgspec.json.decode(event.object, type=_Pod)
        self._version = pod.metadata.resource_version
        if event.type == "DELETED":
            self._pods.pop(pod.metadata.name, None)
        elif event.type != "BOOKMARK":
            self._pods[pod.metadata.name] = pod
        self._report()

    def _report(self) -> None:
        pods = [pod for pod in self._pods.values() if pod.is_engine]
        if (counts := (len(pods), len(self._pods))) != self._counts:
            self._counts = counts
            logger.info("%s: %d of %d can serve", self._source, *counts)
        sightings = [
            Sighting(self._role, f"http://{Address(pod.status.ip, port)}")
            for pod in pods
            for port in pod.engine_ports(self._port)
        ]
        self._membership.report(self._source, sightings, self._problem)


@contextlib.asynccontextmanager
async def _at_least(secs: float) -> AsyncIterator[None]:
    """Make a block last at least `secs`, so that a server that fails at once is not hammered."""
    until = time.monotonic() + secs
    yield
    await asyncio.sleep(max(0, until - time.monotonic()))
