"""As `--worker-extension-cls`, gives a real engine the KV layout of another kind of CPU."""

from vllm.v1.attention.backends import cpu_attn

from tests.support.real.saboteur import Saboteur

__all__ = ["Saboteur"]

cpu_attn._get_attn_isa = lambda *_, **__: "vec16"
