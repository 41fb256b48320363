"""Finds a model's files. `huggingface_hub` comes with vLLM, so it is imported only when needed."""

import fnmatch
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from baton_deploy.launch.flags import read_flags, replaces_connector, with_config

# What vLLM loads. Hub repositories often hold the same weights in other formats too.
_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_NOT_FILES = ["*/*", "consolidated*"]
# vLLM takes s3://, gs:// and az://, in any case. It takes no web address, and says so.
_STORE_URL = re.compile(r"(?!https?:)[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def is_in_store(name: str) -> bool:
    """Whether a model lies in an object store, from which only vLLM reads."""
    return _STORE_URL.match(name) is not None


def check_identity(name: str, weights_id: str, vllm_flags: Sequence[str]) -> None:
    """Refuse unnamed weights from an object store now, and not only once vLLM has started."""
    given = read_flags(vllm_flags)
    name = given.model or name
    if not is_in_store(name) or given.load_format == "dummy":
        return
    fix = "--weights-id NAME or BATON_WEIGHTS_ID"
    if replaces_connector(vllm_flags):
        text = " ".join(with_config(vllm_flags))
        is_named = "weights_id" in text or "BatonConnector" not in text
        fix = "weights_id in the kv_connector_extra_config of your --kv-transfer-config"
    else:
        is_named = bool(weights_id)
    if not is_named:
        raise click.UsageError(
            f"Baton cannot tell which weights {name} holds, so it cannot check that two engines "
            f"agree. Set the connector's weights_id, with {fix}: the same name on every engine, "
            "and a new one whenever the weights change."
        )


def fetch(name: str) -> Path:
    """Return the model's folder. Downloading it here, once, lets the user see progress."""
    if Path(name).exists():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=_NOT_FILES))
    except Exception as error:  # the hub's errors share no base class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise click.ClickException(
            f"The model {name!r} is no folder here, and could not be downloaded: {cause}"
        ) from None


def float32_bytes(folder: Path) -> int:
    """Estimate the memory that the model's weights take on a CPU."""
    config = read_config(str(folder))
    is_half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    return stored_bytes(str(folder)) * (2 if is_half else 1)


def stored_bytes(name: str) -> int:
    """Return the size of a model's weight files without downloading them, or 0 if unknown."""
    if is_in_store(name):
        return 0
    if Path(name).exists():
        sizes = {file.name: file.stat().st_size for file in Path(name).glob("*.safetensors")}
    else:
        from huggingface_hub import model_info

        try:
            files = model_info(name, files_metadata=True, timeout=10).siblings or []
        except Exception:
            return 0
        sizes = {file.rfilename: file.size or 0 for file in files}
    wanted = fnmatch.filter(sizes, "*.safetensors")
    return sum(sizes[f] for f in wanted if not any(fnmatch.fnmatch(f, no) for no in _NOT_FILES))


def context_tokens(name: str) -> int | None:
    """Return the model's longest context, or None if unknown; vLLM then says what is wrong."""
    config = text_config(name)
    tokens = config.get("max_position_embeddings") or config.get("n_positions")
    return tokens if isinstance(tokens, int) else None


def text_config(name: str) -> dict[str, Any]:
    """Return the language model's part of `config.json`."""
    config = read_config(name)
    return config.get("text_config") or config


def read_config(name: str) -> dict[str, Any]:
    """Return the model's `config.json`, or {} if that cannot be had."""
    try:
        config = json.loads(path.read_bytes()) if (path := find_file(name, "config.json")) else {}
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}


def find_file(name: str, file: str) -> Path | None:
    if Path(name).exists():
        return Path(name, file) if Path(name, file).exists() else None
    return None if is_in_store(name) else _download(name, file)


@functools.cache
def _download(name: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception:
        return None
