"""A container's first process: it passes signals on to its one child, and reaps all the others.

Linux gives that process every orphan, and drops any signal that it has no handler for, so vLLM in
its place would collect zombies, and miss a SIGTERM while it starts. This file runs as a script, to
hold no more memory than a bare interpreter.
"""

import os
import signal
import sys

_PASSED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
_AWAITED = {signal.SIGCHLD, *_PASSED}


def fork_if_pid_1() -> None:
    """As process 1, fork and become the init of the child. Call it before any thread starts."""
    if os.getpid() != 1:
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if child := os.fork():
        os.execv(sys.executable, [sys.executable, "-I", "-S", __file__, str(child)])
    signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _serve(child: int) -> int:
    while True:
        sent = signal.sigwaitinfo(_AWAITED)
        if sent.si_signo != signal.SIGCHLD:
            if sent.si_code <= 0:  # a terminal's have reached the child too
                os.kill(child, sent.si_signo)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_serve(int(sys.argv[1])))
