"""LMCache's folder of KV files, as a plug-in for its server, with checksums and a size limit.

LMCache's own loads any file that is long enough, never replaces a short one, and never deletes.
In format 1, a file is LMCache's bytes, then the xxh3-128 of the file's name and those bytes.
"""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any

import xxhash
from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L2AdapterListener
from lmcache.v1.distributed.key_codec import decode_fs_filename, encode_fs_filename
from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2Adapter, FSL2AdapterConfig
from lmcache.v1.memory_management import MemoryObj

from baton_connector.vllm_adapter.lmcache import private

logger = init_logger(__name__)

FORMAT_FOLDER = "baton-kv-v1"

_ABANDONED_SECS = 600  # a younger temporary file may be another server's


class CheckedFolder(private.Folder, FSL2Adapter):
    def __init__(self, settings: dict[str, Any], **_: object) -> None:
        """`settings` has `folder`, and may have `max_bytes`: by default half of the free space."""
        self._folder = Path(settings["folder"], FORMAT_FOLDER)
        self._make_folder()
        super().__init__(FSL2AdapterConfig(str(self._folder)))
        private.require(self, "submit_store_task", "submit_load_task", "query_load_result")
        self._loads: dict[int, tuple[list[ObjectKey], list[MemoryObj]]] = {}
        found = self._scan()
        room = shutil.disk_usage(self._folder).free + sum(found.values())
        self.start_counting(found, settings.get("max_bytes") or max(1, room // 2))

    def register_listener(self, listener: L2AdapterListener) -> None:
        """Add a listener and tell it of the existing files, or LMCache would never evict them."""
        super().register_listener(listener)
        known = dict(self.counted)
        listener.on_l2_keys_stored(list(known), list(known.values()))

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        with contextlib.suppress(OSError):  # the write then fails, and says why
            self._make_folder()
        sealed: list[Any] = [_ChecksummedChunk(*pair) for pair in zip(keys, objects, strict=True)]
        return super().submit_store_task(keys, sealed)

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        task_id = super().submit_load_task(keys, objects)
        self._loads[task_id] = (keys, objects)
        return task_id

    def query_load_result(self, task_id: int) -> Bitmap | None:
        if (loaded := super().query_load_result(task_id)) is None:
            return None
        damaged = []
        for index, (key, kv) in enumerate(zip(*self._loads.pop(task_id), strict=True)):
            if not (loaded.test(index) and self._is_intact(key, kv)):
                loaded.clear(index)
                damaged.append(key)
        if damaged:
            logger.warning("Dropping %d damaged or missing file(s) of KV", len(damaged))
            self.delete(damaged)  # so that the recomputed KV can take their place
        return loaded

    def delete(self, keys: list[ObjectKey]) -> None:
        super().delete(keys)
        # Also those that someone else has deleted, or eviction would choose them for ever.
        if missing := [key for key in keys if key in self.counted]:
            self.discount(missing)

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives its prompt away

    def _is_intact(self, key: ObjectKey, kv: MemoryObj) -> bool:
        expected = _checksum(key, kv)
        try:
            with (self._folder / encode_fs_filename(key)).open("rb") as file:
                file.seek(len(kv.byte_array))
                return file.read(len(expected) + 1) == expected
        except OSError:
            return False

    def _scan(self) -> dict[ObjectKey, int]:
        """Return the size of each file that earlier runs have left, newest first."""
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError, ValueError):  # gone meanwhile, or not LMCache's
                stat = path.stat()
                if path.suffix == ".tmp" and stat.st_mtime < time.time() - _ABANDONED_SECS:
                    path.unlink()
                files.append((stat.st_mtime, decode_fs_filename(path.name), stat.st_size))
        return {key: size for _, key, size in sorted(files, key=lambda file: -file[0])}


class _ChecksummedChunk:
    """Stands in for a chunk, and makes its copy only when the file is written."""

    def __init__(self, key: ObjectKey, kv: MemoryObj) -> None:
        self._key, self._kv = key, kv

    @property
    def byte_array(self) -> bytes:
        return b"".join((self._kv.byte_array, _checksum(self._key, self._kv)))


def _checksum(key: ObjectKey, kv: MemoryObj) -> bytes:
    state = xxhash.xxh3_128(encode_fs_filename(key).encode())
    state.update(kv.byte_array)
    return state.digest()
