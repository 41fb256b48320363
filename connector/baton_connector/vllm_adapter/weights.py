"""Names a model's or an adapter's weights by what they are, never by where they lie."""

import functools
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from vllm.config import VllmConfig
from vllm.v1.request import Request

from baton_connector.layout.fingerprint import digest_weights, weight_files


class Weights(NamedTuple):
    name: str  # in the fingerprint: `weights_id`, a hub commit, or a folder's digest
    digest: str = ""  # of the files, if that says which weights the engine runs


def check_weights_have_a_name(config: VllmConfig, weights_id: str) -> None:
    """Weights that are streamed from an object store leave no file to digest, and no commit."""
    source = config.model_config.model_weights or config.model_config.model
    if "://" in source and not weights_id and config.load_config.load_format != "dummy":
        raise _nameless(source)


def identify_weights(config: VllmConfig, weights_id: str) -> Weights:
    check_weights_have_a_name(config, weights_id)
    model = config.model_config
    if weights_id or config.load_config.load_format == "dummy":
        return Weights(weights_id or "dummy")
    source = model.model_weights or model.model
    if Path(source).exists():
        _check_unchanged(Path(source), config)
        name = digest = digest_weights(Path(source))
    else:
        # vLLM 0.30 resolves a revision once; older ones load what the cache then points to.
        name = getattr(model.revision, "resolved", None)
        try:
            file = try_to_load_from_cache(source, "config.json", revision=name or model.revision)
        except HFValidationError:  # another hub's way to name a model, or one file of it
            raise _nameless(source) from None
        snapshot = Path(file).parent if isinstance(file, str) else None
        name = name or (snapshot.name if snapshot else None)
        digest = digest_weights(snapshot) if snapshot else None
    if not name:
        raise _nameless(source)
    return Weights(name, digest or "")


def _nameless(source: str) -> ValueError:
    return ValueError(
        f"BatonConnector cannot tell which weights {source} holds, so it cannot check that two "
        "engines agree; name them with `weights_id` in kv_connector_extra_config"
    )


class Adapters:
    """vLLM may read an adapter's folder at any time, and does not say when it has."""

    def __init__(self) -> None:
        self._digests: dict[tuple[int, str], str] = {}

    def digest(self, request: Request) -> str:
        """Empty without an adapter, or for one that is no local folder.

        Once the folder has changed, the engine may hold either version, so this matches no other.
        """
        adapter = request.lora_request
        if adapter is None:
            return ""
        folder, key = Path(adapter.lora_path), (adapter.lora_int_id, adapter.lora_path)
        if not folder.is_dir():
            return self._digests.get(key, "")
        found = _digest_once(folder, tuple(f.stat().st_ctime_ns for f in weight_files(folder)))
        if self._digests.setdefault(key, found) != found:
            self._digests[key] = f"changed-{secrets.token_hex(8)}"
        return self._digests[key]


def predates_engine(folder: Path, config: VllmConfig) -> bool:
    """Whether an adapter's folder is sure to hold what the engine has loaded from it."""
    paths = (folder, folder / "adapter_config.json", *weight_files(folder))
    stats = [stat for path in paths if path.exists() for stat in (path.stat(), path.lstat())]
    return bool(stats) and max(stat.st_ctime_ns for stat in stats) < _started_ns(config)


@functools.lru_cache(maxsize=1024)
def _digest_once(folder: Path, changed_ns: tuple[int, ...]) -> str:
    return digest_weights(folder) or ""


def _check_unchanged(folder: Path, config: VllmConfig) -> None:
    """The files are digested after they were loaded, which on RBLN can be an hour later."""
    for file in weight_files(folder):
        if _started_ns(config) < file.stat().st_mtime_ns <= time.time_ns():
            raise ValueError(
                f"{file} changed while this engine started, so BatonConnector cannot tell which "
                "weights it loaded; start the engine again"
            )


def _started_ns(config: VllmConfig) -> int:
    # vLLM makes it from the clock, before it loads anything. Under Ray it has a suffix.
    return int(config.instance_id.partition("_")[0])
