"""Ends an engine's other processes when its front end has been killed, and could not.

They would keep their memory and their devices for ever. This runs as a child of the front end.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

PR_SET_PDEATHSIG = 1
_POLL_SECS = 0.5
_PATIENCE_SECS = 3.0


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Start the guard, around the exec of vLLM. Children that exist already are spared."""
    if sys.platform != "linux":
        yield
        return
    spared = [str(child.pid) for child in psutil.Process().children()]
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-m", __name__, str(os.getpid()), *spared]
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as guard:
        try:
            yield
        finally:
            guard.kill()


def _watch(parent_pid: int, spared: set[int]) -> None:
    # What is sent to the whole group must not end this one first.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGHUP)
    parent, own = psutil.Process(parent_pid), set[psutil.Process]()
    # Orphans get another parent, so they have to be known beforehand.
    while os.getppid() == parent_pid:
        own = {each for each in own if _is_alive(each)}
        own.update(_family(parent, spared))
        signal.sigtimedwait({signal.SIGHUP}, _POLL_SECS)
    own.update([child for each in own for child in _children(each)])
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in own:
            with contextlib.suppress(psutil.Error):
                # Python's tracker frees their shared memory once they have gone, and then ends.
                if "resource_tracker" not in " ".join(process.cmdline()):
                    end(process)
        deadline = time.monotonic() + _PATIENCE_SECS
        while any(map(_is_alive, own)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _family(parent: psutil.Process, spared: set[int]) -> Iterator[psutil.Process]:
    """Yield descendants too, since a data-parallel rank's own front end may be the one killed."""
    spared = set(spared)
    for child in _children(parent):  # each comes after its parent
        with contextlib.suppress(psutil.Error):
            if child.pid in spared or child.ppid() in spared:
                spared.add(child.pid)
            else:
                yield child


def _children(process: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    _watch(int(sys.argv[1]), {os.getpid(), *map(int, sys.argv[2:])})
