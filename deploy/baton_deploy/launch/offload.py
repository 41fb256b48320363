"""Offloading with LMCache: what was asked for, and which of its connectors an engine gets."""

import errno
import re
import socket
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import click

from baton_connector.wire.address import Address
from baton_deploy.launch import machine
from baton_deploy.launch.flags import replaces_connector
from baton_deploy.launch.rbln import Npus

DEFAULT_GB = 2.0
DEFAULT_PORT = 5555  # LMCache's
NO_USAGE_REPORTS = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
QUIET = {"LMCACHE_LOG_LEVEL": "WARNING"}  # unless it is set. LMCache logs every chunk otherwise
VARIABLE_PREFIX = "BATON_OFFLOAD_"

_SERIES = (0, 5, 7), (0, 6)  # the first release that the guards know, and the first they do not
_INSTALL = "pip install 'lmcache>=0.5.7,<0.6'"


class Child(NamedTuple):
    """LMCache as a child of `MultiConnector`."""

    entry: Mapping[str, object]
    environment: Mapping[str, str]  # wins over variables that are set


@dataclass(frozen=True)
class Offload:
    gb: float = DEFAULT_GB
    folder: Path | None = None
    disk_gb: float | None = None
    server: Address | None = None  # one that runs already

    def flags(self) -> list[str]:
        """Return the flags that pass these settings to another `baton` process."""
        if self.server:
            return ["--offload-server", str(self.server)]
        given = {"gb": self.gb, "dir": self.folder, "disk-gb": self.disk_gb}
        return [f"--offload-{name}={value}" for name, value in given.items() if value is not None]

    def is_in_engine(self, npus: Npus | None) -> bool:
        """Whether the vendor's in-rank connector is used. Its files lack checksums and a limit."""
        return bool(npus and not self.server and not self.folder and find_spec("lmcache_rbln"))

    def needs_server(self, npus: Npus | None) -> bool:
        return self.server is None and not self.is_in_engine(npus)

    def check(self, npus: Npus | None, vllm_flags: Sequence[str] = ()) -> None:
        """Raise unless it can work here, before minutes are spent finding out."""
        if replaces_connector(vllm_flags):
            raise click.UsageError(
                "--kv-transfer-config would replace the connectors that offloading needs; leave "
                "out one or the other"
            )
        if not self.is_in_engine(npus):
            _check_upstream(npus)
        if self.server:
            _check_listens(self.server)
        else:
            machine.check_offload_memory(self.gb)
        if self.folder:
            _check_folder(self.folder)

    def child(self, block_tokens: int, weights_id: str = "") -> Child:
        """Configure LMCache's own connector if there is a server, and else the vendor's."""
        if self.server:
            entry = {
                "kv_connector": "LMCacheMPConnector",
                "kv_connector_module_path": "baton_connector.vllm_adapter.offload",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {
                    "lmcache.mp.host": f"tcp://{self.server.host}",
                    "lmcache.mp.port": self.server.port,
                    **({"weights_id": weights_id} if weights_id else {}),
                },
            }
            return Child(entry, NO_USAGE_REPORTS)
        environment = {
            **NO_USAGE_REPORTS,
            "LMCACHE_LOCAL_CPU": "True",
            "LMCACHE_MAX_LOCAL_CPU_SIZE": str(self.gb),
            "LMCACHE_CHUNK_SIZE": str(block_tokens),
            # So that every process, and every run, gives a prompt the same key.
            "LMCACHE_PRE_CACHING_HASH_ALGORITHM": "sha256_cbor",
            "PYTHONHASHSEED": "0",
        }
        return Child({"kv_connector": "RBLNLMCacheConnectorV1", "kv_role": "kv_both"}, environment)


def read_offload(values: dict[str, Any]) -> Offload | None:
    """Take the offloading flags out of a command's values. None if there are none."""
    gb, folder, disk_gb, server = (
        values.pop(f"offload_{name}", None) for name in ("gb", "dir", "disk_gb", "server")
    )
    if server and (gb or folder or disk_gb):
        raise click.UsageError(
            "--offload-server names a server that has its own memory and folder; leave out the "
            "other --offload flags"
        )
    if disk_gb and not folder:
        raise click.UsageError("--offload-disk-gb limits a folder; name one with --offload-dir")
    if server:
        return Offload(server=_read_address(server))
    if not gb and not folder:
        return None
    return Offload(gb or DEFAULT_GB, _read_folder(folder) if folder else None, disk_gb or None)


def _read_folder(typed: str) -> Path:
    try:
        return Path(typed).expanduser().resolve()
    except RuntimeError as error:  # an unknown ~user, or a loop of links
        raise click.UsageError(f"--offload-dir cannot be {typed!r}: {error}") from None


def _read_address(typed: str) -> Address:
    try:
        url = urlsplit(typed if "://" in typed else f"tcp://{typed}")
        if url.scheme == "tcp" and url.hostname and ":" not in url.hostname and url.path in "/":
            return Address(url.hostname, url.port or DEFAULT_PORT)
    except ValueError:
        pass
    raise click.UsageError(
        f"--offload-server is {typed!r}, and must be HOST:PORT, with a name or an IPv4 address and "
        "the server's --port, not its HTTP port"
    )


def _check_upstream(npus: Npus | None) -> None:
    if npus and not npus.resumes_after_loads():
        raise click.ClickException(
            f"On {npus}, only the vendor's own LMCache connector can offload, and only to memory; "
            "install lmcache-rbln from the vendor's portal, or vllm-rbln 0.11.2.post1 or later."
        )
    try:
        version = metadata.version("lmcache")
    except metadata.PackageNotFoundError:
        raise click.ClickException(f"Offloading needs LMCache; install it: {_INSTALL}") from None
    if not _SERIES[0] <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _SERIES[1]:
        raise click.ClickException(f"Baton cannot offload with LMCache {version}; run {_INSTALL}")


def _check_listens(server: Address) -> None:
    try:
        socket.create_connection(server, timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise click.ClickException(
            f"No LMCache server answers at {server} ({error}); start it first, for example with "
            "`baton offload-server`."
        ) from None


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not folder.is_dir():
            raise click.ClickException(
                f"--offload-dir {str(folder)!r} is no folder that Baton can write to: "
                f"{error.strerror}."
            ) from None
