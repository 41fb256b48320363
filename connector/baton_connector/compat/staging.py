"""`pool_bytes`, under the name and with the result that it was released with."""

from collections.abc import Sequence

from baton_connector.layout.groups import Group
from baton_connector.vllm_adapter.rank.caches import pool_bytes
from baton_connector.vllm_adapter.rank.devices import Part


def staging_sizes(
    chunk_tokens: int, groups: Sequence[Group], parts: Sequence[Part], staging_mb: int | None = None
) -> tuple[int, int]:
    """The pool's size, and as much for a step."""
    num_bytes = pool_bytes(chunk_tokens, groups, parts, staging_mb)
    return num_bytes, num_bytes
