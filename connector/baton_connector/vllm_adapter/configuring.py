"""What Baton adds while vLLM builds the configuration of an engine that has BatonConnector.

That is the only moment at which the HTTP front end can be reached, and it comes before the engine
has loaded anything. Engines with other connectors are left as they are.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vllm.config import VllmConfig

from baton_connector.vllm_adapter import internals, releases, weights

_Step = Callable[[VllmConfig], None]


@functools.cache
def extend_vllm_config() -> None:
    internals.wrap(VllmConfig, "__post_init__", _preparing)
    internals.wrap(VllmConfig, internals.ENABLES_EMBEDS, _as_without_a_connector)


def readmits() -> bool:
    """Whether the engine takes earlier output. Its front end has the plug-in if its core has."""
    return releases.can_readmit() and extend_vllm_config.cache_info().currsize > 0


@functools.cache
def _extend_front_end() -> None:
    from baton_connector.vllm_adapter import readmission  # which imports most of vLLM

    readmission.extend_front_end(_own_settings)


def takes_unasked_embeds(config: VllmConfig) -> bool:
    """Whether vLLM enabled embeddings itself, as it does if Baton's plug-in loaded too late."""
    media = config.model_config.multimodal_config
    return getattr(media, "allow_missing_mm_embeddings", False) and not config.ec_transfer_config


def _preparing(finish: _Step) -> _Step:
    def step(config: VllmConfig) -> None:
        finish(config)
        for settings in _own_settings(config):
            weights.begin_digest(config, settings.get("weights_id", ""))
            if releases.can_readmit():
                _extend_front_end()

    return step


def _as_without_a_connector(resolve: _Step) -> _Step:
    """Hide the connector while vLLM decides whether clients may send embeddings.

    Since 0.30, vLLM lets an engine that loads KV take embeddings, even without their tensors. Baton
    sends none. A client's can kill the engine, which is why a plain one refuses them.
    """

    def step(config: VllmConfig) -> None:
        transfer = config.kv_transfer_config
        if _own_settings(config):
            config.kv_transfer_config = None
        try:
            resolve(config)
        finally:
            config.kv_transfer_config = transfer

    return step


def _own_settings(config: VllmConfig) -> list[Mapping[str, Any]]:
    """Return the settings of each BatonConnector in the configuration."""

    def search(entry: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
        settings = entry.get("kv_connector_extra_config") or {}
        if entry.get("kv_connector") == "BatonConnector":
            yield settings
        for child in settings.get("connectors", ()):
            yield from search(child)

    transfer = config.kv_transfer_config
    return list(search(vars(transfer))) if transfer and config.model_config else []
