"""Waits for a condition. The limit only ends a test that has failed; nothing is timed."""

import asyncio
import socket
import time


def until(condition, limit_secs=30):
    deadline = time.monotonic() + limit_secs
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01 if limit_secs <= 30 else 0.2)
    return result


async def eventually(condition, limit_secs=30):
    deadline = time.monotonic() + limit_secs
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
