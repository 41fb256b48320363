"""Digests every byte of a model's or an adapter's files.

Up to 1 GiB of weights is one stream of xxh3, which takes a fraction of a second. That spelling
names KV in users' offload folders, so it cannot change. Beyond that, the digest is of each file's
SHA-256, which the Hugging Face hub has worked out already, and which can be remembered.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import xxhash

logger = logging.getLogger("vllm.baton")

SMALL_BYTES = 1 << 30

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_CONFIGS = ("config.json", "adapter_config.json")
_OTHER_CONFIGS = ("params.json", "*quant*config.json")  # Mistral's, and the quantisers'
_INDEX = "model.safetensors.index.json"
_SHA256 = re.compile("[0-9a-f]{64}")
_READ_BYTES = 4 << 20
_MAX_THREADS = 8
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest that a file system has
_FIRST_REAL_TIME_NS = 10**18  # images that are built reproducibly give their files an earlier one

Stamp = tuple[int, int, int, int]


def weight_files(path: Path) -> list[Path]:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in candidates if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]


def config_files(path: Path) -> list[Path]:
    """List the files that say how the weights are read and used."""
    files = [path / name for name in _CONFIGS]
    files += [file for pattern in _OTHER_CONFIGS for file in sorted(path.glob(pattern))]
    if b'"auto_map"' in _bytes_of(path / "config.json"):  # the model brings its own code
        files += sorted(path.glob("*.py"))
    index = _bytes_of(path / _INDEX)
    if index and any(file.name.encode() not in index for file in path.glob("model*.safetensors")):
        files.append(path / _INDEX)  # it chooses among the shards
    return [file for file in files if file.is_file()]


def is_large(path: Path) -> bool:
    return sum(file.stat().st_size for file in weight_files(path)) > SMALL_BYTES


def digest_weights(path: Path, cache_folder: Path) -> str | None:
    """Digest the weights in `path`, if it has any. `cache_folder` keeps large files' hashes."""
    if not (files := weight_files(path)):
        return None
    state = xxhash.xxh3_128(json.dumps([file.stat().st_size for file in files]).encode())
    for config in config_files(path):
        state.update(config.read_bytes())
    if is_large(path):
        hashes = _map_in_threads(
            lambda file: hub_hash(file) or _file_hash(file, cache_folder), files
        )
        state.update(json.dumps(hashes).encode())
    else:
        for piece in (piece for file in files for piece in _pieces(file)):
            state.update(piece)
    return state.hexdigest()


def hub_hash(file: Path) -> str | None:
    """Return the SHA-256 that names a large file in the hub's cache, unless it was edited."""
    if not file.is_symlink() or is_edited_in_cache(file):
        return None
    blob = file.readlink()
    return blob.name if blob.parent.name == "blobs" and _SHA256.fullmatch(blob.name) else None


def is_edited_in_cache(link: Path) -> bool:
    """Whether a file is newer than its link, which the hub's client makes after the download."""
    return link.stat().st_mtime_ns > link.lstat().st_mtime_ns


def stamp(file: Path) -> Stamp:
    """Return values that change with the file. Its ctime, unlike its mtime, cannot be set."""
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def changed_since(path: Path, since_ns: int) -> Path | None:
    """Find a file of the model that was written, replaced, moved or relinked since then."""
    path = path.absolute()
    files = [*weight_files(path), *config_files(path)]
    times = [(file, stat.st_ctime_ns) for file in files for stat in (file.stat(), file.lstat())]
    times += [
        (each, each.lstat().st_ctime_ns) for each in (path, *path.parents) if each.is_symlink()
    ]
    # A new file in the folder changes both of its times, and renaming the folder only one.
    if (stat := path.stat()).st_ctime_ns != stat.st_mtime_ns:
        times.append((path, stat.st_ctime_ns))
    now_ns = time.time_ns()  # a file server's clock can be ahead
    return next((file for file, at_ns in times if since_ns < at_ns <= now_ns), None)


def _file_hash(file: Path, cache_folder: Path) -> str:
    before = stamp(file)
    with _cached_hash(file, cache_folder) as cached:
        if known := cached.get(str(before)):
            return known
        state, began_ns = hashlib.sha256(), time.time_ns()
        for piece in _pieces(file):
            state.update(piece)
        # A file that was changed within one tick of the reading could change again unseen.
        if _FIRST_REAL_TIME_NS < before[-1] < began_ns - _CLOCK_TICK_NS and stamp(file) == before:
            cached.clear()
            cached[str(before)] = state.hexdigest()
        return state.hexdigest()


@contextlib.contextmanager
def _cached_hash(file: Path, cache_folder: Path) -> Iterator[dict[str, str]]:
    """Yield a file's saved hash by stamp, under a lock so that only one process hashes it."""
    with contextlib.ExitStack() as stack:
        stream, cached = None, {}
        try:
            cache_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()
            stream = stack.enter_context((cache_folder / name).open("a+b", buffering=0))
            fcntl.lockf(stream, fcntl.LOCK_EX)  # unlike `flock`, no forked process inherits it
            stream.seek(0)
            with contextlib.suppress(ValueError):
                cached = json.loads(stream.read())
        except OSError as error:
            logger.warning("Baton cannot remember the hash of %s: %s", file, error)
        earlier = dict(cached)
        yield cached
        if stream is not None and cached != earlier:
            with contextlib.suppress(OSError):
                stream.truncate(0)
                stream.write(json.dumps(cached).encode())


def _map_in_threads(work: Callable[[Path], str], files: Sequence[Path]) -> list[str]:
    """Map over files in daemon threads. An executor's would keep a failed engine from exiting."""
    turns = threading.Semaphore(_MAX_THREADS)

    def run(file: Path, result: "Future[str]") -> None:
        with turns:
            try:
                result.set_result(work(file))
            except Exception as error:
                result.set_exception(error)

    results = [Future[str]() for _ in files]
    for job in zip(files, results, strict=True):
        threading.Thread(target=run, args=job, name="baton-digest", daemon=True).start()
    return [result.result() for result in results]


def _pieces(file: Path) -> Iterator[bytes]:
    with file.open("rb", buffering=0) as stream:
        yield from iter(lambda: stream.read(_READ_BYTES), b"")


def _bytes_of(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
