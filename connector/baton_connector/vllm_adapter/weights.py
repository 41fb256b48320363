"""Names a model's weights by what they are, never by where they lie."""

import contextlib
import functools
import json
import re
import secrets
import threading
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from safetensors import safe_open
from vllm import envs
from vllm.config import VllmConfig

from baton_connector.layout import digests

_SAVE_METADATA = ("_name_or_path", "transformers_version")  # in a config.json


class Weights(NamedTuple):
    name: str  # in the fingerprint: `weights_id`, a hub commit, or a folder's digest
    digest: str = ""  # of the files, if that says which weights the engine runs


class Source(NamedTuple):
    """Where weights are loaded from."""

    model: str
    revision: str | None

    @classmethod
    def of(cls, config: VllmConfig) -> "Source":
        model = config.model_config
        # vLLM 0.30 resolves a revision once; older ones load what the cache then points to.
        revision = getattr(model.revision, "resolved", None) or model.revision
        return cls(model.model_weights or model.model, revision)

    @property
    def is_local(self) -> bool:
        return Path(self.model).exists()

    def files(self) -> Path | None:
        """Return the model's own folder or file, or its snapshot in the hub's cache."""
        return Path(self.model) if self.is_local else hub_snapshot(*self, "config.json")


def unknown_weights() -> str:
    """Return a name for weights that matches no other."""
    return f"unknown-{secrets.token_hex(8)}"


def hub_snapshot(name: str, revision: str | None, file_name: str) -> Path | None:
    try:
        file = try_to_load_from_cache(name, file_name, revision=revision)
    except HFValidationError:  # another hub's way to name a model, or one file of it
        return None
    return Path(file).parent if isinstance(file, str) else None


def digest_files(path: Path) -> str | None:
    return digests.digest_weights(path, Path(envs.VLLM_CACHE_ROOT, "baton-digests"))


def begin_digest(config: VllmConfig, weights_id: str) -> None:
    """Read a large folder while the engine loads and compiles, so that its hashes are known."""
    if not _given_name(config, weights_id) and (source := Source.of(config)).is_local:
        _digest_in_background(Path(source.model))


def check_weights_have_a_name(config: VllmConfig, weights_id: str) -> None:
    """Refuse unnamed weights from an object store, which leave no file or commit to go by."""
    if "://" in (model := Source.of(config).model) and not _given_name(config, weights_id):
        raise _unknown_weights_error(model)


def identify_weights(config: VllmConfig, weights_id: str) -> Weights:
    """Identify the weights that the engine has started with."""
    check_weights_have_a_name(config, weights_id)
    if name := _given_name(config, weights_id):
        return Weights(name)
    return identify_source(Source.of(config), started_ns(config))


def identify_source(source: Source, loaded_from_ns: int) -> Weights:
    """Identify loaded weights. Raises `ValueError` unless the files are surely those loaded."""
    files = source.files()
    digest = digest_files(files) if files else None
    name = digest
    if files is None:
        name = _commit(source)
    elif not source.is_local and _is_unmodified(files):
        name = files.name
    # The files are digested after they were loaded, which on RBLN can be an hour later.
    elif changed := digests.changed_since(files, loaded_from_ns):
        raise ValueError(
            f"{changed} changed while this engine started, so BatonConnector cannot tell which "
            "weights it loaded; start the engine again"
        )
    if not name:
        raise _unknown_weights_error(source.model)
    return Weights(name, digest or "")


def quick_name(config: VllmConfig, weights_id: str) -> str:
    """Return the weights' name or, if that could take long, one for all models of their shape."""
    source = Source.of(config)
    if _given_name(config, weights_id) or not (source.is_local and _is_large(source)):
        return identify_weights(config, weights_id).name
    return structure(source)


def structure(source: Source) -> str:
    """Describe a checkpoint by its settings and tensor names, without the values."""
    settings: list[object] = []
    tensors: list[str] = []
    if (files := source.files()) is not None:
        for file in digests.config_files(files):
            text = file.read_text(errors="replace")
            settings.append(_without_save_metadata(text) if file.name == "config.json" else text)
        for file in digests.weight_files(files):
            tensors += _tensor_names(file)
    return json.dumps([settings, sorted(tensors)], sort_keys=True)


def started_ns(config: VllmConfig) -> int:
    # vLLM makes it from the clock, before it loads anything. Under Ray it has a suffix.
    return int(config.instance_id.partition("_")[0])


def _given_name(config: VllmConfig, weights_id: str) -> str:
    return weights_id or ("dummy" if config.load_config.load_format == "dummy" else "")


def _is_large(source: Source) -> bool:
    return digests.is_large(Path(source.model))


def _commit(source: Source) -> str | None:
    try:
        validate_repo_id(source.model)
    except HFValidationError:  # such as one file of a repository, which the commit does not tell
        return None
    return source.revision if re.fullmatch("[0-9a-f]{40}", source.revision or "") else None


def _is_unmodified(snapshot: Path) -> bool:
    """Whether a snapshot still matches its commit. A cache links all files or copies all."""
    files = [*digests.weight_files(snapshot), *digests.config_files(snapshot)]
    links = [file for file in files if file.is_symlink()]
    return len(links) in (0, len(files)) and not any(map(digests.is_edited_in_cache, links))


@functools.cache
def _digest_in_background(path: Path) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # `identify_weights` meets it again, and tells
            if digests.is_large(path):
                digest_files(path)

    threading.Thread(target=run, name="baton-digest", daemon=True).start()


def _without_save_metadata(config: str) -> object:
    return {name: value for name, value in json.loads(config).items() if name not in _SAVE_METADATA}


def _tensor_names(file: Path) -> list[str]:
    if file.suffix != ".safetensors":
        return [f"{file.name} of {file.stat().st_size} bytes"]
    with safe_open(file, "pt") as tensors:
        return list(tensors.keys())


def _unknown_weights_error(source: str) -> ValueError:
    return ValueError(
        f"BatonConnector cannot tell which weights {source} holds, so it cannot check that two "
        "engines agree; name them with `weights_id` in kv_connector_extra_config"
    )
