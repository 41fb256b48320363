"""In each rank: copies between the engine's blocks and LMCache's server.

A copy runs on the engine's thread, and has ended, on the device too, when its call returns. So none
can touch a block that has been reused. Only waits for the server have a time limit, and the server
is sent bytes, never a way to the blocks. No failure may leave a copy, or hold that thread long.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from lmcache.integration.vllm.vllm_multi_process_adapter import (
    LMCacheMPWorkerAdapter,
    LoadStoreOp,
    send_ping,
)
from lmcache.v1.multiprocess.futures import MessagingFuture
from lmcache.v1.multiprocess.transfer_context import EngineDrivenTransferContext
from lmcache.v1.multiprocess.transfer_context.inline import EngineDrivenContextInline
from lmcache.v1.platform import synchronize_device

from baton_connector.vllm_adapter.lmcache import private

logger = logging.getLogger("vllm.baton")

_PIECE_TOKENS = 128  # or one chunk. With 1,024, a prompt of 40 MB took three times as long
_MAX_REPORTED_IDS = 1 << 16


class Copier(private.Adapter, LMCacheMPWorkerAdapter):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        private.require(self, "submit_store_request", "store_futures")
        private.require(self, "submit_retrieve_request", "retrieve_futures")

    def new_transfer_context(self) -> EngineDrivenTransferContext:
        """Choose the context that copies on the engine's thread.

        Left to choose, LMCache stores from background threads on any device that has streams,
        events and pinned memory, or lets its server reach into the device's memory.
        """
        return EngineDrivenTransferContext(self.instance_id, self.req_client)

    def register_kv_caches(self, *arguments: Any, **options: Any) -> None:
        super().register_kv_caches(*arguments, **options)
        self._check_context()
        self.start_heartbeat()  # or a restart before the first request goes unnoticed

    def submit_store_request(
        self, request_id: str, op: LoadStoreOp, *arguments: Any, **options: Any
    ) -> None:
        submit = super().submit_store_request

        def store(piece: LoadStoreOp) -> bool:
            submit(request_id, piece, *arguments, **options)
            future = self.store_futures.pop(request_id, None)
            return future is None or future.result()

        if self.is_kv_writer:
            self._copy("store", request_id, op, store)

    def submit_retrieve_request(
        self, request_id: str, op: LoadStoreOp, *arguments: Any, **options: Any
    ) -> None:
        submit = super().submit_retrieve_request

        def load(piece: LoadStoreOp) -> bool:
            submit(request_id, piece, *arguments, **options)
            future, _ = self.retrieve_futures.pop(request_id, (None, None))
            return future is not None and future.result()

        outcome: MessagingFuture[bool] = MessagingFuture()
        outcome.set_result(self._copy("load", request_id, op, load))
        # Skipped blocks are hits that other requests share, and no failure spoils them.
        skipped = op.skip_first_n_tokens * self.blocks_in_chunk // self.lmcache_tokens_per_chunk
        self.retrieve_futures[request_id] = (outcome, op.flat_block_ids[skipped:])

    def get_finished(
        self, finished_req_ids_from_engine: set[str]
    ) -> tuple[set[str] | None, set[str] | None]:
        # LMCache never forgets these. With copies that end at once, it needs only the last few.
        if len(self.reported_ids) > _MAX_REPORTED_IDS:
            self.reported_ids.intersection_update(finished_req_ids_from_engine)
        sent, loaded = super().get_finished(finished_req_ids_from_engine)
        return sent, loaded

    def _copy(
        self, verb: str, request_id: str, op: LoadStoreOp, copy: Callable[[LoadStoreOp], bool]
    ) -> bool:
        if not self.is_healthy:
            return False
        try:
            self._check_context()  # the server may have come back with other flags
            # A dead server costs a ping less time than a copy.
            if send_ping(self.req_client, self.heartbeat_secs) and all(map(copy, self._pieces(op))):
                return True
            logger.warning("LMCache did not %s the KV of request %r", verb, request_id)
        except Exception:
            logger.exception("LMCache could not %s the KV of request %r", verb, request_id)
            # LMCache has not waited for the part of the copy that it had queued on the device.
            for device in {tensor.device for tensor in self.kv_caches.values()}:
                synchronize_device(device)
        # The next heartbeat that is answered registers this rank again. A server that has
        # forgotten it answers those, and no copy.
        self.mark_unhealthy()
        return False

    def _check_context(self) -> None:
        context = self.transfer_ctx
        if type(context) is not EngineDrivenTransferContext:
            raise ValueError(
                f"This LMCache copies with {type(context).__name__}, which could touch blocks "
                "that the engine has reused; install lmcache 0.5.7, or turn offloading off"
            )
        if not isinstance(context.engine_driven_context, EngineDrivenContextInline):
            raise ValueError(
                "Through shared memory, LMCache keeps what a killed engine has half written; start "
                "its server without --shm-name"
            )

    def _pieces(self, op: LoadStoreOp) -> Iterator[LoadStoreOp]:
        """Split a copy, since LMCache sends each as one message and holds it several times."""
        if len(op.block_ids) > 1:  # it finds a sliding window from where the copy ends
            yield op
            return
        chunk_tokens = self.lmcache_tokens_per_chunk
        block_tokens = chunk_tokens // self.blocks_in_chunk
        step = max(1, _PIECE_TOKENS // chunk_tokens) * chunk_tokens
        for offset in range(0, op.end - op.start, step):
            blocks = op.block_ids[0][offset // block_tokens : (offset + step) // block_tokens]
            start, skip = op.start + offset, 0 if offset else op.skip_first_n_tokens
            yield LoadStoreOp(op.token_bytes, [blocks], start, min(start + step, op.end), skip)
