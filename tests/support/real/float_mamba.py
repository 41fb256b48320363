"""As `--worker-cls`, lets vLLM load a float32 Mamba on a CPU with AVX-512 BF16.

There it packs the convolution's weights for a kernel that takes only 16-bit types.
"""

from vllm import _custom_ops
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]

del _custom_ops.causal_conv1d_weight_pack
