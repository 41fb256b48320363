"""Tells LMCache whose KV a request may share.

LMCache knows KV by the model's path and the tokens. All else that KV depends on goes into one tag
on the request, which LMCache's in-process connectors put into their keys, and `offload.py` too.
"""

import hashlib
import json
import secrets
from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.request import Request

from baton_connector.vllm_adapter import releases
from baton_connector.vllm_adapter.identity import Identity
from baton_connector.vllm_adapter.metadata import Handshake
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.wire.ticket import carries_ticket

TAG = "lmcache.tag.baton"
SKIP_SAVE = "lmcache.skip_save"


def short_hash(*values: object) -> str:
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def unique_tag() -> str:
    """Return a tag under which nothing has been stored, so that nothing is loaded."""
    return secrets.token_hex(16)


class Tags:
    def __init__(
        self, config: VllmConfig, setup: Setup, identity: Identity, ranks: Sequence[Handshake]
    ) -> None:
        self._setup = setup
        media = config.model_config.multimodal_config
        self._engine = short_hash(
            # Users' offloaded KV is under tags that name the media's settings only below.
            {name: value for name, value in identity.fingerprint.items() if name != "media"},
            releases.VLLM,
            # Unlike a transfer, LMCache keeps each rank's share as it is.
            [rank.layers for rank in ranks],
            getattr(config.cache_config, "kv_cache_layout", None),
            media and (media.mm_processor_kwargs, media.media_io_kwargs),
        )

    def apply(self, request: Request) -> None:
        """Tag a request, replacing a client's `lmcache.*` settings, which can stop an engine."""
        if (params := request.sampling_params) is None:
            return
        extra = params.extra_args = dict(params.extra_args or {})
        # First, so that it stands if what follows raises.
        extra["kv_transfer_params"] = {TAG: unique_tag(), SKIP_SAVE: True}
        if self._may_share(request):
            media = [
                (f.identifier, f.mm_position.offset, f.mm_position.length)
                for f in request.mm_features
            ]
            adapter = self._setup.adapters.digest(request)
            tag = short_hash(self._engine, request.cache_salt or None, adapter, media)
            extra["kv_transfer_params"] = {TAG: tag}

    def _may_share(self, request: Request) -> bool:
        return not (
            carries_ticket(request.kv_transfer_params)  # its KV is BatonConnector's to load
            or releases.needs_logits(request)
            or request.prompt_embeds is not None  # its token ids say nothing
            or request.resumable  # its prompt will grow
            or (request.mm_features and not self._setup.hashes_media)
            or not self._setup.adapters.may_offload(request)
        )
