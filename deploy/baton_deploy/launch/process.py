"""An engine that `baton up` runs: its port, its processes and its log."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click
import psutil

from baton_connector.wire.address import Address
from baton_deploy.launch.gpus import Share
from baton_deploy.launch.guard import PR_SET_PDEATHSIG
from baton_proxy.fleet.engine import BOTH, Pool

LOOPBACK = "127.0.0.1"

_ANY_PORT = Address(LOOPBACK, 0)
_TRIES = 100
_STOP_SECS = 8.0
_TAIL_LINES = 20
# As it exits, one of vLLM's libraries prints more than a screen of leak warnings.
_EXIT_NOISE = re.compile(r"nanobind| - leaked | - \.\.\. skipped")
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): ")


class EngineProcess:
    def __init__(self, role: Pool, index: int, num_ports: int = 1) -> None:
        """`num_ports` is above 1 for an engine with a port for each data-parallel rank."""
        self.role = role
        self.name = f"{'engine' if role is BOTH else role.value}-{index}"
        self._reservations = reserve_ports(num_ports + 2 * (num_ports > 1))
        ports = [str(each.getsockname()[1]) for each in self._reservations]
        self.urls = [f"http://{LOOPBACK}:{port}" for port in ports[:num_ports]]
        self._address = ["--host", LOOPBACK, "--port", ports[0]]
        # vLLM's defaults for these two are the same on every engine.
        for name, port in zip(("supervisor", "rpc"), ports[num_ports:], strict=False):
            self._address += [f"--data-parallel-{name}-port", port]
        self.npus: Mapping[str, str] = {}  # the variable that names its own
        self.gpus: Share | None = None
        self.flags: Sequence[str] = ()  # more for `baton engine`
        self._process: subprocess.Popen[bytes] | None = None

    def start(
        self, model: str, vllm_flags: Sequence[str], environment: Mapping[str, str], logs: Path
    ) -> None:
        self.log = logs / f"{self.name}.log"
        if self.gpus:
            vllm_flags = [*self.gpus.flags(), *vllm_flags]
            environment = {**environment, **self.gpus.variables}
        command = [
            *(sys.executable, "-m", "baton_deploy", "engine"),
            *("--stop-with-parent", str(os.getpid())),
            *("--role", self.role.value, "--model", model),
            *("--kv-host", LOOPBACK, "--kv-port", "0", *self.flags),
            *("--", *vllm_flags, *self._address),
        ]
        with self.log.open("wb") as log:
            # In a session of its own, Ctrl-C misses it and all its processes can be found.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**environment, **self.npus},
                start_new_session=True,
            )

    def shares_gpus_with(self, other: "EngineProcess") -> bool:
        return bool(self.gpus and other.gpus and self.gpus.devices == other.gpus.devices)

    def has_exited(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def describe_exit(self) -> str:
        """Say how the engine ended, and show the end of its log."""
        assert self._process is not None
        code = self._process.returncode
        how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        return f"({how}). {log_end(self.log)}"

    def ask_to_stop(self) -> None:
        """Signal the front end alone, which then shuts the other processes down in order."""
        if self._process is not None:
            self._process.terminate()

    def signal_all(self, number: int) -> None:
        for pid in self._pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def is_running(self) -> bool:
        """Whether any of the engine's processes is left; workers can outlive their parent."""
        return bool(self._pids())

    def _pids(self) -> list[int]:
        """Find its processes by their session, since each rank's server starts a group."""
        if self._process is None:
            return []
        self._process.poll()
        pids = []
        for process in psutil.process_iter(["status"]):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                is_ours = os.getsid(process.pid) == self._process.pid
                if is_ours and process.info["status"] != psutil.STATUS_ZOMBIE:
                    pids.append(process.pid)
        if not pids:
            self._process = None  # because the system may now give its id to a stranger
            for reservation in self._reservations:
                reservation.close()
        return pids


def log_end(log: Path) -> str:
    text = log.read_text(errors="replace")
    lines = [line for line in text.splitlines() if not _EXIT_NOISE.search(line)]
    head, tail = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
    # When a worker fails, the log ends with the front end's "see root cause above".
    first_error = [line for line in head if _EXCEPTION.search(line) and "WARNING" not in line]
    shown = [first_error[0], "...", *tail] if first_error else tail
    return f"The end of {log}:\n" + "\n".join(f"    {line}" for line in shown)


def reserve_port(address: Address = _ANY_PORT) -> socket.socket:
    """Bind a port without listening, so that a child can take it and nobody else is given it."""
    with contextlib.ExitStack() as unless_bound:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        reservation = unless_bound.enter_context(socket.socket(family))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(address)
        unless_bound.pop_all()
    return reservation


def reserve_ports(count: int, first: Address = _ANY_PORT) -> list[socket.socket]:
    """Reserve consecutive ports, which are any free ones if the first is 0."""
    for _ in range(1 if first.port else _TRIES):
        held: list[socket.socket] = []
        try:
            held.append(reserve_port(first))
            for port in range(start := held[0].getsockname()[1] + 1, start + count - 1):
                if not first.port:  # without SO_REUSEADDR, this fails on another's reservation
                    with socket.socket(held[0].family) as trial:
                        trial.bind((first.host, port))
                held.append(reserve_port(Address(first.host, port)))
            return held
        except (OSError, OverflowError, TypeError) as error:  # the last is for an unusable name
            problem = str(error)
            for reservation in held:
                reservation.close()
    ports = f"{count} ports from {first}" if count > 1 else first
    raise click.ClickException(f"An engine cannot listen on {ports}: {problem}.")


def stop_with_parent(parent_pid: int, number: int = signal.SIGTERM) -> None:
    """Have Linux send this process a signal when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent_pid:  # it ended while this process was starting
        sys.exit(1)


def stop_all(engines: Sequence[EngineProcess]) -> None:
    """Return once no process of any engine is left."""
    for engine in engines:
        engine.ask_to_stop()
    _wait_until(lambda: all(engine.has_exited() for engine in engines))
    for number in (signal.SIGTERM, signal.SIGKILL):
        for engine in engines:
            engine.signal_all(number)
        _wait_until(lambda: not any(engine.is_running() for engine in engines))


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _STOP_SECS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
