"""Virtual time on real sockets, for the tests that are marked `virtual_time`.

The clock moves on only when the loop has nothing left to do. So a busy machine changes no timing,
and after `asyncio.sleep(secs)` all that was due within `secs` has happened. That holds for work on
the loop and in its executor. Other threads and processes are not waited for.
"""

import asyncio
import select
import selectors
import time

_TURN_SECS = 1e-5  # so that a loop that is never idle still reaches its timers
_SPEED = 20  # at most, which leaves other threads and the kernel some real time
_JOB_SECS = 1.0  # after which a job in the executor may itself be waiting for the clock


class _Clock:
    def __init__(self):
        self.real, self.virtual_now = time.monotonic, None

    def read(self):
        return self.virtual_now or self.real()


_clock = _Clock()


def install():
    """Call it before Baton is imported, since some modules keep the function that they find."""
    time.monotonic = _clock.read


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jobs = set()
        super().__init__(_Selector(self._jobs))
        _clock.virtual_now = _clock.real()

    def run_in_executor(self, *arguments):
        self._jobs.add(job := super().run_in_executor(*arguments))
        job.add_done_callback(self._jobs.discard)
        return job

    def close(self):
        super().close()
        _clock.virtual_now = None


class _Selector(selectors.EpollSelector):
    def __init__(self, jobs):
        super().__init__()
        self._jobs = jobs

    def select(self, timeout=None):
        _clock.virtual_now += _TURN_SECS
        if (ready := super().select(0)) or timeout == 0:
            return ready
        if timeout is None:
            return super().select(None)
        real_secs = _JOB_SECS if self._jobs else timeout / _SPEED
        if select.select([self], [], [], real_secs)[0]:  # epoll waits whole milliseconds
            return super().select(0)
        _clock.virtual_now += timeout
        return []
