"""Waits for a condition. The limit only ends a test that has failed; nothing is timed."""

import asyncio
import errno
import random
import socket
import time

_claims = []


def until(condition, limit_secs=30):
    deadline = time.perf_counter() + limit_secs  # virtual time would stand still here
    while not (result := condition()):
        assert time.perf_counter() < deadline, "the condition never came true"
        time.sleep(0.01 if limit_secs <= 30 else 0.2)
    return result


async def eventually(condition, limit_secs=30):
    """In virtual time, other threads still get a sixth of the limit in real time."""
    deadline, real_deadline = time.monotonic() + limit_secs, time.perf_counter() + limit_secs / 6
    while not (result := condition()):
        has_time = time.monotonic() < deadline or time.perf_counter() < real_deadline
        assert has_time, "the condition never came true"
        await asyncio.sleep(0.005)
    return result


def free_port():
    """The first of eight that are free, as an engine takes one for each rank.

    An engine binds it much later, so it lies below those that Linux hands out, and is claimed
    against other test processes by a name that only one socket can have.
    """
    while True:
        first = random.SystemRandom().randrange(20_000, 32_000, 8)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0baton-test-port-{first}")
            for port in range(first, first + 8):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _claims.append(claim)
            if len(_claims) > 64:
                _claims.pop(0).close()
            return first
