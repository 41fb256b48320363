"""Tracks which weights an engine holds under each adapter's name.

vLLM reads an adapter's folder when it is told to load it, and again whenever it has dropped the
adapter for lack of room. So a folder is digested as it is loaded, and looked at again at each use.
"""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from baton_connector.layout import digests
from baton_connector.vllm_adapter import internals
from baton_connector.vllm_adapter.weights import digest_files, hub_snapshot, unknown_weights

logger = logging.getLogger("vllm.baton")

_Stamps = list[digests.Stamp]


@dataclass
class _Adapter:
    stamps: _Stamps  # of its files, when they were last digested
    digest: str
    is_known: bool  # or else its digest is made up, and matches no other engine's
    may_offload: bool = False  # only if its digest is sure to be that of the loaded weights
    version: int = 0  # counts the weights that its name has had here before


class Adapters:
    def __init__(self, started_ns: int, publish: Callable[[str, str], None]) -> None:
        """`publish` is called with an adapter's name and digest whenever the digest changes."""
        self._started_ns, self._publish = started_ns, publish
        self._by_source: dict[tuple[int, str], _Adapter] = {}
        self._by_name: dict[str, _Adapter] = {}

    @contextlib.contextmanager
    def loading(self, adapter: LoRARequest) -> Iterator[None]:
        """Wrap vLLM's loading of an adapter, and record the digest of what it loaded."""
        before = _stamps(_folder(adapter))
        yield
        if adapter.load_inplace or _key(adapter) not in self._by_source:
            loaded = _read(_folder(adapter))
            if before and before != loaded.stamps:  # one from the hub may have had no files yet
                loaded.digest, loaded.is_known = unknown_weights(), False
            loaded.may_offload = loaded.is_known
            self._remember(adapter, loaded)

    def digest(self, request: Request) -> str:
        """Return the digest of the request's adapter, or "" if it has none."""
        return self.digest_of(request.lora_request) if request.lora_request else ""

    def digest_of(self, adapter: LoRARequest) -> str:
        return self._find(adapter).digest

    def may_offload(self, request: Request) -> bool:
        return request.lora_request is None or self._find(request.lora_request).may_offload

    def keep_apart(self, request: Request) -> None:
        """Let a new request share cached blocks only with those of the same weights.

        vLLM's prefix cache knows an adapter by its name alone.
        """
        if request.lora_request is not None:
            held = self._find(request.lora_request)
            if not held.is_known:
                internals.hash_apart(request, secrets.token_hex(16))
            elif held.version:
                internals.hash_apart(request, str(held.version))

    def _find(self, adapter: LoRARequest) -> _Adapter:
        if (held := self._by_source.get(_key(adapter))) is None:  # vLLM is about to load it
            held = _read(folder := _folder(adapter))
            if held.is_known and folder is not None:
                held.may_offload = not digests.changed_since(folder, self._started_ns)
            self._remember(adapter, held)
        elif held.is_known and _stamps(folder := _folder(adapter)) not in ([], held.stamps):
            found = _read(folder)
            if found.digest != held.digest:
                logger.warning(
                    "%s has changed since the adapter %r was loaded, and vLLM may hold either "
                    "version, so its KV is neither cached nor shared until it is loaded again",
                    *(adapter.lora_path, adapter.lora_name),
                )
                held.digest, held.is_known, held.may_offload = unknown_weights(), False, False
                self._publish(adapter.lora_name, held.digest)
            held.stamps = found.stamps
        return held

    def _remember(self, adapter: LoRARequest, new: _Adapter) -> None:
        if (old := self._by_name.get(adapter.lora_name)) is not None:
            new.version = old.version + (old.digest != new.digest)
        self._by_source[_key(adapter)] = self._by_name[adapter.lora_name] = new
        self._publish(adapter.lora_name, new.digest)


def _key(adapter: LoRARequest) -> tuple[int, str]:
    return adapter.lora_int_id, adapter.lora_path


def _folder(adapter: LoRARequest) -> Path | None:
    path = Path(adapter.lora_path).expanduser()
    return path if path.is_dir() else hub_snapshot(adapter.lora_path, None, "adapter_config.json")


def _stamps(folder: Path | None) -> _Stamps:
    """Stamp a folder's files. Empty if it has no weights now, so vLLM could load none either."""
    with contextlib.suppress(OSError):
        if folder is not None and (files := digests.weight_files(folder)):
            return list(map(digests.stamp, [*files, *digests.config_files(folder)]))
    return []


def _read(folder: Path | None) -> _Adapter:
    stamps, digest = _stamps(folder), None
    with contextlib.suppress(OSError):
        digest = digest_files(folder) if folder else None
    if digest is None or _stamps(folder) != stamps:
        return _Adapter(stamps, unknown_weights(), is_known=False)
    return _Adapter(stamps, digest, is_known=True)
