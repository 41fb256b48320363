"""Indexes the blocks that each engine has cached, from its KV events.

vLLM's own block hashes depend on its settings, so they only name the blocks. A block's key here is
a hash of its tokens and its parent's key. A block whose parent was stored before the proxy listened
starts a chain of its own, an *orphan*: without those, nothing behind a system prompt that never
leaves the cache would be known. vLLM evicts children first, so such a parent is still there.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, Event

MAX_BLOCKS = 500_000  # in all; about 300 bytes each
_DEVICE = (None, "GPU")  # as vLLM calls any accelerator's memory
_ORPHAN = "orphan"


class _Cache:
    def __init__(self) -> None:
        self.block_tokens = 0
        self.group: int | None = None  # the one cache group that is followed
        self.keys: dict[int | bytes, int] = {}  # by vLLM's hash
        self.spares: Counter[int | bytes] = Counter()  # likewise: vLLM does not merge equal blocks
        # By key, how many hashes have it. Blocks that differ only in their images share one.
        self.copies: Counter[int] = Counter()
        self.orphans: set[int] = set()

    def forget(self, name: int | bytes, key: int) -> None:
        """Drop the remaining records of a block that has been removed from `keys`."""
        del self.spares[name]
        self.copies[key] -= 1
        if not self.copies[key]:
            del self.copies[key]
            self.orphans.discard(key)


class BlockIndex:
    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        self._caches: dict[Engine, _Cache] = {}

    def __len__(self) -> int:
        return sum(len(cache.keys) for cache in self._caches.values())

    @property
    def followed(self) -> Collection[Engine]:
        """The engines that have published a stored block. Some engines publish no events."""
        return self._caches.keys()

    def forget(self, engine: Engine) -> None:
        self._caches.pop(engine, None)

    def apply(self, engine: Engine, events: Iterable[Event]) -> None:
        for event in events:
            cache = self._caches.get(engine)
            if isinstance(event, AllBlocksCleared):
                if cache is not None:
                    self._caches[engine] = _Cache()
            elif event.medium not in _DEVICE:
                continue
            elif isinstance(event, BlockStored):
                if _is_complete(event):
                    self._store(cache or self._caches.setdefault(engine, _Cache()), event)
            elif cache is not None and (event.group_idx or 0) == cache.group:
                _remove(cache, event)

    def find(
        self, engines: Iterable[Engine], ids: Sequence[int], model: str | None, salt: str | None
    ) -> dict[Engine, int]:
        """Count the cached tokens of a prompt on each of `engines` that publishes events."""
        found: dict[Engine, int] = {}
        contents: dict[int, list[int]] = {}  # by block size
        for engine in engines:
            if (cache := self._caches.get(engine)) is not None:
                size = cache.block_tokens or len(ids) + 1
                if size not in contents:  # vLLM computes the last token in any case
                    contents[size] = _contents(ids[: len(ids) - 1], size)
                adapter = model if engine.is_adapter(model) else None
                found[engine] = size * _depth(cache, contents[size], adapter, salt)
        return found

    def _store(self, cache: _Cache, event: BlockStored) -> None:
        size, hashes = event.block_size, event.block_hashes
        if cache.group is None:
            cache.group = event.group_idx or 0
        # A prompt's end can be stored as a smaller block.
        if cache.group != (event.group_idx or 0) or size < cache.block_tokens:
            return
        cache.block_tokens = size
        parent = event.parent_block_hash
        is_orphan = parent is not None and parent not in cache.keys
        if parent is None:
            extras = next(iter(event.extra_keys or ()), None) or ()
            key = hash((event.lora_name, repr(extras[1:] if event.lora_name else extras)))
        else:
            key = cache.keys.get(parent, hash((_ORPHAN, event.lora_name)))
        for name, content in zip(hashes, _contents(event.token_ids, size), strict=True):
            if name in cache.keys:
                key = cache.keys[name]
                cache.spares[name] += 1
            else:
                key = cache.keys[name] = hash((key, content))
                cache.copies[key] += 1
            if is_orphan:
                cache.orphans.add(key)
                is_orphan = False
        while len(cache.keys) * len(self._caches) > self._max_blocks:
            cache.forget(*cache.keys.popitem())  # the newest, as chains run through the old


def _is_complete(event: BlockStored) -> bool:
    """Whether the event's cache keeps every token, which a sliding window or a state does not."""
    is_full = event.kv_cache_spec_kind in (None, "full_attention", "mla_attention")
    return is_full and 0 < len(event.token_ids) == event.block_size * len(event.block_hashes)


def _remove(cache: _Cache, event: BlockRemoved) -> None:
    for name in event.block_hashes:
        if cache.spares[name]:
            cache.spares[name] -= 1
        elif name in cache.keys:
            cache.forget(name, cache.keys.pop(name))


def _contents(ids: Sequence[int], size: int) -> list[int]:
    return [hash(tuple(ids[at - size : at])) for at in range(size, len(ids) + 1, size)]


def _depth(cache: _Cache, contents: Sequence[int], adapter: str | None, salt: str | None) -> int:
    """Count a prompt's cached blocks. A salted one matches no orphan, which shows no salt."""
    key, depth = hash((adapter, repr((salt,) if salt else ()))), 0
    adopts, orphan_root = bool(cache.orphans) and not salt, hash((_ORPHAN, adapter))
    for number, content in enumerate(contents, 1):
        key = hash((key, content))
        if key not in cache.copies:
            if not adopts:
                break
            if (key := hash((orphan_root, content))) not in cache.orphans:
                continue
        depth = number
    return depth
