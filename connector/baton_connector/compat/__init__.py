"""Where the modules of the first release are now, and what only they keep alive."""

MOVED: dict[str, tuple[str, ...]] = {
    "vllm_adapter.admission": ("ledger.admission",),
    "vllm_adapter.caches": ("vllm_adapter.rank.caches", "compat.staging"),
    "vllm_adapter.decode": ("vllm_adapter.scheduler.decode",),
    "vllm_adapter.devices": ("vllm_adapter.rank.devices",),
    "vllm_adapter.disk": ("vllm_adapter.lmcache.disk",),
    "vllm_adapter.geometry": ("vllm_adapter.rank.geometry",),
    "vllm_adapter.headroom": ("compat.headroom",),
    "vllm_adapter.late_handshake": ("vllm_adapter.multi.late_handshake",),
    "vllm_adapter.offload": ("vllm_adapter.lmcache.guard",),
    "vllm_adapter.prefill": ("vllm_adapter.scheduler.prefill",),
    "vllm_adapter.shared_loads": ("vllm_adapter.multi.shared_loads",),
    "vllm_adapter.siblings": ("vllm_adapter.multi.siblings",),
    "vllm_adapter.tags": ("vllm_adapter.lmcache.tags",),
    "vllm_adapter.worker": ("vllm_adapter.rank.worker",),
}
