"""Follows the weights that an engine loads while it runs. vLLM tells a connector of none.

Such calls pass through the engine's core, between two steps. When one has changed the weights, the
requests that were under way are aborted, since one answer comes from one set of weights. What was
cached is dropped, and the engine gets a new identity.
"""

import hashlib
import logging
import re
import time
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from baton_connector.vllm_adapter import weights
from baton_connector.vllm_adapter.adapters import Adapters
from baton_connector.vllm_adapter.internals import EngineHandles
from baton_connector.vllm_adapter.weights import Source, Weights
from baton_connector.wire.ticket import expected_weights

logger = logging.getLogger("vllm.baton")

# vLLM's own methods, and those of workers' extensions as trainers name them.
_CHANGES_WEIGHTS = re.compile(r"(load|update|reset|sync).*weight|t_weight_update$|^load_model$")
_RELOAD = "reload_weights"


class Reloads:
    def __init__(
        self,
        config: VllmConfig,
        engine: EngineHandles,
        adapters: Adapters,
        first: Weights,
        on_change: Callable[[Weights], None],
    ) -> None:
        self._config, self._engine, self._adapters = config, engine, adapters
        self._first = self._weights = first
        self._on_change = on_change
        self._structure = _structure_or_none(Source.of(config))
        engine.intercept("collective_rpc", self._call_ranks)
        engine.intercept("sleep", self._sleep)
        engine.intercept("add_lora", self._load_adapter)
        engine.intercept("add_request", self._add_request)

    def _call_ranks(self, call: Callable[..., Any], method: Any, *more: Any, **named: Any) -> Any:
        name = method if isinstance(method, str) else getattr(method, "__name__", "")
        if not _CHANGES_WEIGHTS.search(name) or "draft" in name:
            return call(method, *more, **named)
        began_ns, found = time.time_ns(), None
        try:
            results = call(method, *more, **named)
            if name == _RELOAD and not _gives_tensors(*more, **named):
                found = self._identify(call(_source_of)[0], began_ns)
            return results
        finally:  # a call that fails can have changed some of them
            self._adopt(found or Weights(weights.unknown_weights()))

    def _sleep(self, sleep: Callable[..., Any], level: int = 1, *more: Any, **named: Any) -> Any:
        result = sleep(level, *more, **named)
        if level >= 2 and self._config.model_config.enable_sleep_mode:  # it discards the weights
            self._adopt(Weights(weights.unknown_weights()))
        return result

    def _load_adapter(self, load: Callable[[LoRARequest], bool], adapter: LoRARequest) -> bool:
        users = {
            request.request_id: self._adapters.digest(request)
            for request in self._engine.scheduler.requests.values()
            if request.lora_request and request.lora_request.lora_int_id == adapter.lora_int_id
        }
        with self._adapters.loading(adapter):
            result = load(adapter)
        digest = self._adapters.digest_of(adapter)
        self._engine.abort([request_id for request_id, old in users.items() if old != digest])
        return result

    def _add_request(self, add: Callable[..., None], request: Request, *more: Any) -> None:
        """Add a request, unless it resumes a stream that expects other weights than these."""
        expected = expected_weights(request.kv_transfer_params)
        if expected is None or expected == [self._weights.name, self._adapters.digest(request)]:
            add(request, *more)
        else:
            self._engine.reject(request)

    def _identify(self, source: Source, began_ns: int) -> Weights | None:
        try:
            found = weights.identify_source(Source(*source), began_ns)
        except (OSError, ValueError) as error:
            logger.warning("Baton cannot tell which weights were loaded: %s", error)
            return None
        if self._structure is not None and _structure_or_none(Source(*source)) == self._structure:
            return self._first if found.digest == self._first.digest != "" else found
        # The engine keeps its own settings, and those of its tensors that the checkpoint lacks.
        history = f"{self._weights.name} {found.name}"
        return Weights(hashlib.sha256(history.encode()).hexdigest()[:32])

    def _adopt(self, new: Weights) -> None:
        if new != self._weights:
            self._weights = new
            self._engine.abort(list(self._engine.scheduler.requests))
            self._engine.drop_caches()
            self._on_change(new)


def _gives_tensors(timeout: Any = None, args: Any = (), kwargs: Any = None) -> bool:
    """Whether a call of `reload_weights` brings its own, instead of naming files."""
    return (args[0] if args else (kwargs or {}).get("weights_iterator")) is not None


def _source_of(worker: Any) -> Source:
    """Return where the last reload came from. It runs in a rank, which alone knows that."""
    model = worker.model_runner.model_config
    return Source(model.model, getattr(model.revision, "resolved", None) or model.revision)


def _structure_or_none(source: Source) -> str | None:
    try:
        return weights.structure(source)
    except Exception:  # safetensors has errors of its own, and vLLM may have read other files
        logger.debug("cannot read the structure of %s", source.model, exc_info=True)
        return None
