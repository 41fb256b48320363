"""As `--worker-extension-cls`, makes a real CPU engine stage its KV as one on a device would."""

from baton_connector.vllm_adapter.rank import caches
from tests.support.real.saboteur import Saboteur

__all__ = ["Saboteur"]

caches._is_in_host_memory = lambda layer, tensor: False
