"""In a rank: the other children of vLLM's `MultiConnector`, which tells a child nothing of them."""

import logging
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from baton_connector.vllm_adapter import internals, releases

logger = logging.getLogger("vllm.baton")

_GUARDED_MODULE = "baton_connector.vllm_adapter.offload"


class Siblings:
    def __init__(self, own: KVConnectorBase_V1) -> None:
        """Find the siblings. vLLM knows the parent only once all of its children are built."""
        family = list(_leaves(get_kv_transfer_group())) if has_kv_transfer_group() else []
        self._others = [c for c in family if not isinstance(c, type(own))] if own in family else []
        self._lmcaches = [
            type(other)
            for other in self._others
            if any("lmcache" in kind.__name__.lower() for kind in type(other).__mro__)
        ]
        self.exist, self.have_lmcache = bool(self._others), bool(self._lmcaches)

    def check(self, decodes: bool, prefills: bool) -> None:
        """Refuse an LMCache sibling that is useless here, or could compete for a ticket's load."""
        for kind in self._lmcaches:
            ignores_tags = kind.__name__ == "LMCacheMPConnector"
            ignores_tags &= kind.__module__ != _GUARDED_MODULE
            if decodes and not prefills:
                raise ValueError(
                    f"{kind.__name__} is of no use beside a BatonConnector that only consumes KV, "
                    'since such an engine runs few prefills; offload where "kv_role" is '
                    '"kv_producer" or "kv_both" in BatonConnector\'s entry'
                )
            if decodes and ignores_tags:
                raise ValueError(
                    "beside LMCache's own connector, two loaders would compete for one request; "
                    f'set its "kv_connector_module_path" to "{_GUARDED_MODULE}"'
                )
            if ignores_tags:
                logger.warning(
                    "LMCache's own connector knows KV by the model's path alone, so it can load KV "
                    'of other weights or adapters; set its "kv_connector_module_path" to "%s"',
                    _GUARDED_MODULE,
                )

    def survive_preemptions(self) -> None:
        """Pass preempted ids straight to each child, on vllm-rbln 0.11.0.

        That release passes request ids to a hook in which `MultiConnector` refuses them.
        """
        if not self.exist or not releases.preempts_by_id():
            return
        parent = get_kv_transfer_group()

        def handle_preemptions(request_ids: Any) -> None:
            for child in _leaves(parent):
                child.handle_preemptions(request_ids)

        parent.handle_preemptions = handle_preemptions  # type: ignore[method-assign,assignment]

    def need_the_handshake(self) -> bool:
        """Whether a sibling has a handshake. `MultiConnector` carries only one child's."""
        return any(other.get_handshake_metadata() is not None for other in self._others)


def _leaves(connector: KVConnectorBase_V1) -> Iterator[KVConnectorBase_V1]:
    if (children := internals.children(connector)) is None:
        yield connector
    for child in children or ():
        yield from _leaves(child)
