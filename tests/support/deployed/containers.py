"""Runs an image as a container engine would, with bubblewrap: in mount, PID, network, IPC and host
name namespaces of its own. There are no cgroups and no seccomp filter."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.deployed.images import buildah, settings_of
from tests.support.outside.programs import program
from tests.support.waiting import until

# Docker's default.
_CAPABILITIES = (
    *("chown", "dac_override", "fowner", "fsetid", "kill", "setgid", "setuid", "setpcap"),
    *("net_bind_service", "net_raw", "sys_chroot", "mknod", "audit_write", "setfcap"),
)


class Mount(NamedTuple):
    source: Path
    target: str
    is_read_only: bool = False


class Spec(NamedTuple):
    """None is the image's own."""

    image: str
    arguments: list | None
    variables: dict
    mounts: list
    entrypoint: list | None = None
    user: str | None = None
    has_init: bool = False
    is_read_only: bool = False
    has_capabilities: bool = True
    shm_bytes: int = 64 << 20
    stop_signal: str | None = None


class Container:
    def __init__(self, spec, network, address, log):
        self.address, self.log, image = address, log, settings_of(spec.image)
        self.http = network.client(f"http://{address}:8000")
        self._network, self._first = network, None
        self._stop_signal = signal.Signals[spec.stop_signal or image.get("StopSignal") or "SIGTERM"]
        self._name = buildah("from", "--pull-never", spec.image)
        self.root = Path(buildah("mount", self._name))
        given = dict(pair.split("=", 1) for pair in image["Env"]) | {"HOME": "/root"}
        self._prefix = [
            *("/usr/bin/env", "-i", *map("=".join, (given | spec.variables).items())),
            *_as_user(spec.user or image["User"] or "root", spec.has_capabilities),
        ]
        mounts = [*spec.mounts, *(Mount(*each, True) for each in network.files(address))]
        words = spec.entrypoint or image["Entrypoint"] or []
        words = [*words, *(image["Cmd"] if spec.arguments is None else spec.arguments)]
        if spec.has_init:  # which is tini in Docker too
            mounts.append(Mount(Path(program("tini-static")), "/usr/sbin/docker-init", True))
            words = ["/usr/sbin/docker-init", "--", *words]
        self._start(spec, mounts, words)

    def _start(self, spec, mounts, words):
        flags = ["--ro-bind" if spec.is_read_only else "--bind", self.root, "/"]
        flags += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys", "--chdir", "/"]
        flags += ["--size", spec.shm_bytes, "--perms", "1777", "--tmpfs", "/dev/shm"]
        for source, target, is_read_only in mounts:
            inside = self.root / target.replace("/var/run/", "/run/").lstrip("/")
            (inside if source.is_dir() else inside.parent).mkdir(parents=True, exist_ok=True)
            if not source.is_dir():
                inside.touch()
            flags += ["--ro-bind" if is_read_only else "--bind", source]
            flags += [f"/{inside.relative_to(self.root)}"]
        flags += ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"]
        flags += ["--hostname", self._network.host_name(self.address), "--die-with-parent"]
        told, tells = os.pipe()
        command = [*self._network.prefix(self.address), program("bwrap"), "--info-fd", tells]
        with self.log.open("wb") as log, os.fdopen(told) as info:
            self.process = subprocess.Popen(
                map(str, [*command, *flags, "--", *self._prefix, *words]),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[tells],
                start_new_session=True,
            )
            os.close(tells)
            started = info.read()
        assert started, self.log.read_text()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first = psutil.Process(json.loads(started)["child-pid"])
            until(lambda: self.process.poll() is not None or self._first.name() != "bwrap")

    def processes(self):
        return [self._first, *self._first.children(recursive=True)]

    def exec(self, *words):
        enter = ["nsenter", f"--target={self._first.pid}", "-m", "-p", "-n", "-i", "-u", "-r", "-w"]
        return subprocess.run([*enter, *self._prefix, *words], capture_output=True, text=True)

    def wait_until(self, passes):
        def has_passed():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)  # a pause, since a check may start an interpreter
            assert self.process.returncode is None, self.log.read_text()[-6000:]
            return passes()

        until(has_passed, limit_secs=800)
        return self

    def stop(self, patience_secs):
        """The exit status. It fails where an engine would lose patience and kill."""
        return self._end(lambda: self._first.send_signal(self._stop_signal), patience_secs)

    def kill(self, victim=None):
        """Its first process, or another that it cannot live without."""
        return self._end((victim or self._first).kill, 60)

    def _end(self, send_signal, patience_secs):
        processes = self.processes()
        send_signal()
        status = self.process.wait(patience_secs)
        assert [each for each in processes if each.is_running()] == []
        self._network.leave(self.address)
        return status

    def close(self):
        if self._first is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._first.kill()
        self.process.wait()
        self.http.close()
        buildah("rm", self._name)


def _as_user(user, has_capabilities):
    name, _, group = user.partition(":")
    kept = "".join(f",+{each}" for each in _CAPABILITIES) if has_capabilities else ""
    flags = [f"--reuid={name}", f"--regid={group or 0}", "--clear-groups", "--inh-caps=-all"]
    return ["setpriv", *flags, f"--bounding-set=-all{kept}", "--no-new-privs", "--"]
