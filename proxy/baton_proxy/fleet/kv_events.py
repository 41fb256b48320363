"""Listens to the KV events that a vLLM engine publishes over ZMQ."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

import msgspec
import zmq
import zmq.asyncio

from baton_connector.wire.address import Address
from baton_proxy.fleet.engine import Engine
from baton_proxy.upstream.endpoint import plain_url

logger = logging.getLogger(__name__)

_HOST = re.compile(r"[\w.-]+|\[[\da-fA-F:.]+\]")
_MAX_BATCH_BYTES = 64 << 20
_MAX_QUEUED_BATCHES = 1000
_POLL_MS = 1000
_HEARTBEAT_MS = 5000  # a subscriber sends nothing, so it would never notice a dead connection


class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[int | bytes]
    parent_block_hash: int | bytes | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[tuple[Any, ...] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int | bytes]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared
_KINDS: dict[str, type[Event]] = {kind.__name__: kind for kind in get_args(Event)}


def read_events(payload: bytes) -> list[Event]:
    """Decode a batch, or raise `ValueError`. Kinds of event that a later vLLM adds are skipped."""
    events: list[Event] = []
    try:
        for event in msgspec.msgpack.decode(payload)[1]:
            name = event[0] if isinstance(event, list) else event["type"]
            if (kind := _KINDS.get(name)) is not None:
                if isinstance(event, list):  # as older releases write it
                    event = dict(zip(kind.__struct_fields__, event[1:], strict=False))
                events.append(msgspec.convert(event, kind))
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise ValueError(str(error)) from None
    return events


def read_sources(texts: Iterable[str]) -> dict[str, str]:
    """Parse `URL=ENDPOINT` texts into ZMQ endpoints by engine URL."""
    sources = {}
    for text in texts:
        url, _, endpoint = map(str.strip, text.partition("="))
        scheme, _, place = endpoint.rpartition("://")
        scheme = scheme.lower() or "tcp"
        host, _, port = place.rstrip("/").rpartition(":")
        if scheme == "tcp" and _HOST.fullmatch(host) and port.isdecimal() and int(port) < 65536:
            sources[plain_url(url)] = f"tcp://{host}:{port}"
        elif scheme == "ipc" and 0 < len(place.encode()) <= zmq.IPC_PATH_MAX_LEN:
            sources[plain_url(url)] = f"ipc://{place}"
        else:
            raise ValueError(
                f"--kv-event-source is {text!r}; write it like "
                "http://10.0.0.5:8000=tcp://10.0.0.5:5557, with an address that can be dialled"
            )
    return sources


class Subscriber:
    def __init__(
        self,
        sources: dict[str, str],
        port: int | None,
        on_events: Callable[[Engine, Sequence[Event]], None],
    ) -> None:
        """Subscribe at an engine's entry in `sources`, or else at its host's `port`, if given."""
        self._sources = sources
        self._port = port
        self._on_events = on_events

    async def follow(self, engine: Engine) -> None:
        while (endpoint := self._endpoint(engine)) is not None:
            try:
                await self._subscribe(engine, endpoint)
            except zmq.ZMQError as error:
                if error.errno != zmq.EINVAL:  # any other cause may pass, so the job starts again
                    raise
                logger.error("cannot follow the KV events at %s: %s", endpoint, error)
                return
            self._on_events(engine, [AllBlocksCleared()])

    def _endpoint(self, engine: Engine) -> str | None:
        """Return where an engine publishes. vLLM adds a data-parallel rank to the port."""
        rank = report.rank if (report := engine.identity.report) else engine.dp_rank or 0
        if (source := self._sources.get(engine.server_url)) is None:
            return f"tcp://{Address(engine.host, self._port + rank)}" if self._port else None
        if engine.dp_rank is None or not rank:
            return source
        if "inproc" in source:  # anywhere in it, so an ipc path can take this form too
            return f"{source}_dp{rank}"
        place, _, port = source.rpartition(":")
        return f"{place}:{int(port) + rank}" if source.startswith("tcp:") else None

    async def _subscribe(self, engine: Engine, endpoint: str) -> None:
        """Receive an engine's events from `endpoint` until that is no longer where they are."""
        with zmq.asyncio.Context.instance().socket(zmq.SUB) as socket:
            socket.linger, socket.ipv6 = 0, "[" in endpoint
            socket.maxmsgsize, socket.rcvhwm = _MAX_BATCH_BYTES, _MAX_QUEUED_BATCHES
            socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, 3 * _HEARTBEAT_MS
            socket.subscribe(b"")
            socket.connect(endpoint)
            await self._listen(engine, endpoint, socket)

    async def _listen(self, engine: Engine, endpoint: str, socket: zmq.asyncio.Socket) -> None:
        expected, has_warned = None, False
        while self._endpoint(engine) == endpoint:
            if not await socket.poll(_POLL_MS):
                continue
            frames = await socket.recv_multipart()
            await asyncio.sleep(0)  # a socket that has more never yields
            try:
                _, number_bytes, payload = frames
                number, events = int.from_bytes(number_bytes, "big"), read_events(payload)
            except ValueError as error:
                if not has_warned:
                    logger.warning("cannot read the KV events of %s: %s", engine.url, error)
                has_warned = True
                continue
            if expected not in (None, number):  # a restart, or lost batches that held evictions
                events.insert(0, AllBlocksCleared())
            expected = number + 1
            self._on_events(engine, events)
