"""The only code that imports vLLM. It translates vLLM's hooks for the folders below it."""

from typing import Any

_NAME = "BatonConnector"


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM may call more than once."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from baton_connector.vllm_adapter.configuring import extend_vllm_config

    extend_vllm_config()
    try:
        KVConnectorFactory.register_connector(_NAME, __name__, _NAME)
    except ValueError:  # already registered
        return


def __getattr__(name: str) -> Any:
    # Every vLLM process imports this module as a plug-in, whether it uses the connector or not.
    if name == _NAME:
        from baton_connector.vllm_adapter.connector import BatonConnector

        return BatonConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
