"""The limits of RBLN's NPUs, which the connector checks, and `baton engine` checks sooner."""

import re

SPANS_BLOCKS = "RBLN-CR13"  # the one chip that can store a chunk which lies in two blocks
WRONG_WITH_WINDOWS = (
    "With a sliding window, the prefix cache of vllm-rbln {} can give a prompt another's KV; "
    "install vllm-rbln 0.12.0 or a later full release."
)
MIXED_CACHES = (
    "it has more than one kind of KV cache, and with such a model a failed transfer would stop a "
    "vLLM before 0.30. To split it, use vllm-rbln 0.12, which runs on REBEL but not on ATOM"
)


def precedes_0_12(release: str) -> bool:
    """Whether a release of vllm-rbln is one of 0.12.0's pre-releases."""
    return re.match(r"0\.12\.0\.?(a|b|rc|dev)", release) is not None
