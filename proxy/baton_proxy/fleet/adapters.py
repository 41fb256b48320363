"""Loads and unloads LoRA adapters on all engines of a model, also on those that join later."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import Struct

from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import loose_json
from baton_proxy.formats.body import Body
from baton_proxy.upstream.calls import CallError, Calls

logger = logging.getLogger(__name__)

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

_CALL_SECS = 300.0  # an engine may have to download the adapter
_LOOK_SECS, _RETRY_SECS = 0.1, 30.0
_MOST_UNLOADED = 1024  # that are remembered


class AdapterOrder(Struct, frozen=True, array_like=True):
    """What an admin last asked for one adapter. Replicas keep the later of two."""

    model: str
    name: str
    body: bytes | None  # of the call that loads it, or None if it is to be unloaded
    at: float  # by the wall clock


class Result(NamedTuple):
    url: str
    status: int
    message: str
    is_in_line: bool  # perhaps since before the call
    body: bytes = b""


class Adapters:
    def __init__(self, fleet: Fleet) -> None:
        self.on_order: Callable[[AdapterOrder], None] = lambda order: None
        self._fleet = fleet
        self._orders: dict[tuple[str, str], AdapterOrder] = {}
        # By engine: when it must next be compared with the orders, and the names that it may hold
        # other weights for, since it has missed an order.
        self._due: dict[Engine, float] = {}
        self._missed = defaultdict[Engine, set[str]](set)
        fleet.on_ready.append(lambda engine: self._due.__setitem__(engine, 0.0))
        fleet.on_removed.append(self._forget)

    def orders(self) -> list[AdapterOrder]:
        return list(self._orders.values())

    def servers(self, model: str) -> list[Engine]:
        """Return one engine of each server of a model. Ranks behind one port share adapters."""
        engines = (each for each in self._fleet if each.first_model == model)
        return list({each.server_url: each for each in engines}.values())

    def obey(self, orders: Iterable[AdapterOrder]) -> None:
        """Take orders that have been carried out, here or by another replica."""
        for order in orders:
            key = order.model, order.name
            if key in self._orders and self._orders[key].at >= order.at:
                continue
            self._orders.pop(key, None)
            self._orders[key] = order
            for engine in self.servers(order.model):
                self._due.setdefault(engine, 0.0)
                if not engine.is_healthy:
                    self._missed[engine].add(order.name)
        unloaded = [key for key, order in self._orders.items() if order.body is None]
        for key in unloaded[:-_MOST_UNLOADED]:
            del self._orders[key]

    async def carry_out(
        self, calls: Calls, model: str, name: str, path: str, body: Body
    ) -> list[Result]:
        """Give each server an admin's call. If any takes it, the others are brought into line."""
        engines, last = self.servers(model), self._orders.get((model, name))
        data = body.splice({}, drop=["model"])
        at = max(time.time(), last.at + 1e-3 if last else 0.0)
        order = AdapterOrder(model, name, data if path == LOAD else None, at)
        results = await asyncio.gather(*(self._call(calls, each, order, data) for each in engines))
        if any(result.status == 200 for result in results):
            for engine, result in zip(engines, results, strict=True):
                if not result.is_in_line:
                    self._missed[engine].add(name)
                    self._due[engine] = time.monotonic() + _RETRY_SECS * engine.is_healthy
            self.obey([order])
            self.on_order(order)
        return results

    async def follow(self, calls: Calls, engine: Engine) -> None:
        """Bring an engine into line whenever it has joined, or there are new orders."""
        while True:
            await asyncio.sleep(_LOOK_SECS if self._orders else 10 * _LOOK_SECS)
            if not (engine.is_healthy and self._due.get(engine, float("inf")) <= time.monotonic()):
                continue
            del self._due[engine]
            if self._orders and not await self._bring_into_line(calls, engine):
                self._due[engine] = time.monotonic() + _RETRY_SECS

    async def _bring_into_line(self, calls: Calls, engine: Engine) -> bool:
        await self._learn_models(calls, engine)
        is_in_line = True
        for key in [key for key in self._orders if key[0] == engine.first_model]:
            if (order := self._orders.get(key)) is None:
                continue
            has_it = order.name in engine.models
            if _agrees(engine, order) and not (has_it and order.name in self._missed[engine]):
                continue
            fields = loose_json.decode(order.body) if order.body else {"lora_name": order.name}
            data = loose_json.encode(fields | ({"load_inplace": has_it} if order.body else {}))
            if not (result := await self._call(calls, engine, order, data)).is_in_line:
                logger.warning("%s: the adapter %r failed: %s", engine, order.name, result.message)
                is_in_line = False
        return is_in_line

    async def _call(self, calls: Calls, engine: Engine, order: AdapterOrder, data: bytes) -> Result:
        url, path = engine.server_url, LOAD if order.body else UNLOAD
        if not engine.is_healthy:
            return Result(url, 503, f"it is out: {engine.problem}", False)
        try:
            status, page = await calls.order(engine, path, data, _CALL_SECS)
        except CallError as error:
            return Result(url, 502, str(error), False)
        await self._learn_models(calls, engine)
        is_inplace = order.body is not None and Body(data).is_true("load_inplace")
        if is_in_line := status == 200 or (_agrees(engine, order) and not is_inplace):
            self._missed[engine].discard(order.name)
        return Result(url, status, _message_in(status, page), is_in_line, page)

    async def _learn_models(self, calls: Calls, engine: Engine) -> None:
        with contextlib.suppress(CallError):
            models = await calls.models(engine)
            for each in engine.port_mates:
                each.models = models

    def _forget(self, engine: Engine) -> None:
        self._due.pop(engine, None)
        self._missed.pop(engine, None)


def _agrees(engine: Engine, order: AdapterOrder) -> bool:
    if (card := engine.models.get(order.name)) is None or order.body is None:
        return card is None and order.body is None
    return card.get("root") in (None, Body(order.body).value("lora_path"))


def _message_in(status: int, page: bytes) -> str:
    match loose_json.decode(page):
        case {"error": {"message": str(message)}}:
            return message
        case {"detail": "Not Found"} if status == 404:
            return (
                "it takes no adapters; give it --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            )
    return page[:1000].decode(errors="replace")
