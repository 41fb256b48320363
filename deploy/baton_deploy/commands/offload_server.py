"""`baton offload-server`: LMCache's server, started again whenever it dies."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

import click

from baton_connector.wire.address import Address
from baton_deploy.launch import machine
from baton_deploy.launch.offload import NO_USAGE_REPORTS, QUIET, Offload
from baton_deploy.launch.process import LOOPBACK, reserve_port, stop_with_parent

_CHUNK_TOKENS = 128  # at least: LMCache rounds it up to the first engine's block size
_START_SECS = 300.0
_STOP_SECS = 5.0
_RESTART_SECS = 2.0


def run(offload: Offload, address: Address) -> NoReturn:
    offload.check(None)
    environment = {
        **QUIET,
        **os.environ,
        **NO_USAGE_REPORTS,
        "OMP_NUM_THREADS": "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # it needs no NPU, and must not open an engine's
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Held, so that nothing else is given the port between two lives of the server.
    with _reserve(address) as reservation, contextlib.suppress(KeyboardInterrupt):
        address = Address(*reservation.getsockname())  # ZMQ takes no host name
        has_served = False
        while True:
            server = subprocess.Popen(
                lmcache_command(offload, address),
                env=environment,
                start_new_session=True,
                preexec_fn=functools.partial(stop_with_parent, os.getpid(), signal.SIGKILL),
            )
            try:
                has_served |= _wait_until_it_listens(server, address)
                if not has_served:
                    raise click.ClickException("LMCache's server failed to start; see above.")
                status = server.wait()
            finally:
                _stop(server)
            click.echo(f"LMCache's server ended with status {status}; starting it again.", err=True)
            time.sleep(_RESTART_SECS)
    sys.exit(0)


def lmcache_command(offload: Offload, address: Address) -> list[str]:
    command = [
        # Not `lmcache server`, whose HTTP API shows anyone on the machine its environment.
        *(sys.executable, "-m", "lmcache.v1.multiprocess.server", "--disable-observability"),
        *("--host", address.host, "--port", str(address.port)),
        *("--supported-transfer-mode", "engine_driven", "--chunk-size", str(_CHUNK_TOKENS)),
        *("--l1-size-gb", str(offload.gb), "--no-l1-use-lazy", "--eviction-policy", "LRU"),
        *("--max-workers", "4"),
        # A rank holds nothing here, and one that is forgotten is not told.
        *("--worker-reap-timeout-seconds", "0"),
    ]
    if offload.folder is None:
        return command
    disk = {
        "type": "plugin",
        "module_path": "baton_connector.vllm_adapter.disk",
        "class_name": "CheckedFolder",
        "adapter_params": {
            "folder": str(offload.folder),
            "max_bytes": int((offload.disk_gb or 0) * machine.GIB),
        },
        "eviction": {"eviction_policy": "LRU", "trigger_watermark": 0.9},
    }
    return [*command, "--l2-adapter", json.dumps(disk), "--l2-prefetch-policy", "retain"]


class OwnServer:
    """Runs `baton offload-server` on a free loopback port, as a child that ends with its parent."""

    def __init__(self, offload: Offload, log: Path | None = None) -> None:
        self._reservation = reserve_port()
        self.address = Address(LOOPBACK, self._reservation.getsockname()[1])
        self.offload = Offload(server=self.address)
        command = [
            *(sys.executable, "-m", "baton_deploy", "offload-server", *offload.flags()),
            *("--host", LOOPBACK, "--port", str(self.address.port)),
            *("--stop-with-parent", str(os.getpid())),
        ]
        with log.open("wb") if log else contextlib.nullcontext() as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def has_started(self) -> bool:
        """Wait until it listens, or has given up."""
        return _wait_until_it_listens(self._process, self.address)

    def close(self) -> None:
        _stop(self._process, 2 * _STOP_SECS)
        self._reservation.close()


def _reserve(address: Address) -> socket.socket:
    try:
        return reserve_port(address)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on {address}: {error.strerror}.") from None


def _wait_until_it_listens(process: "subprocess.Popen[bytes]", address: Address) -> bool:
    host = LOOPBACK if address.host == "0.0.0.0" else address.host
    deadline = time.monotonic() + _START_SECS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_connection((host, address.port), timeout=1).close()
            return True
        time.sleep(0.1)
    return False


def _stop(process: "subprocess.Popen[bytes]", limit_secs: float = _STOP_SECS) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(limit_secs)
    process.kill()
    process.wait()
