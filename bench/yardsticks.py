"""What KV transfers are measured against: a bare socket between two processes, and memcpy."""

import contextlib
import mmap
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

Cores = tuple[int | None, int | None]  # the sender's and the receiver's
ANY_CORES, OWN_CORES = (None, None), (0, 1)


@contextlib.contextmanager
def on_core(index: int | None) -> Iterator[None]:
    """Keep this thread, and the processes that it starts, to one core. None leaves them free."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed if index is None else {sorted(allowed)[index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def noise(num_bytes: int) -> memoryview:
    """In huge pages where the system allows them, which is the best case for a copy."""
    memory, some = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE), os.urandom(1 << 20)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    for start in range(0, num_bytes, len(some)):
        memory.write(some[: num_bytes - start])
    return memoryview(memory)


def _serve(port: int, num_bytes: int) -> None:
    data = noise(num_bytes)
    with socket.create_connection(("127.0.0.1", port)) as sock:
        while sock.recv(1):
            sock.sendall(data)


@contextlib.contextmanager
def bare_socket(num_bytes: int, cores: Cores = ANY_CORES) -> Iterator[Callable[[], float]]:
    """Yield what times one move: one call on each side, over an open connection, no checksum."""
    target = noise(num_bytes)

    def secs() -> float:
        with on_core(cores[1]):
            began = time.perf_counter()
            sock.sendall(b"?")
            left = target
            while left:  # one call moves at most 2 GiB
                moved = sock.recv_into(left, 0, socket.MSG_WAITALL)
                assert moved, "the sender has gone"
                left = left[moved:]
            return time.perf_counter() - began

    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener.getsockname()[1], num_bytes)
        sender = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        with on_core(cores[0]):
            sender.start()
        with listener.accept()[0] as sock:
            secs()
            yield secs
        sender.join()


def memcpy(num_bytes: int) -> Callable[[], float]:
    source, target = noise(num_bytes), noise(num_bytes)

    def secs() -> float:
        began = time.perf_counter()
        target[:] = source
        return time.perf_counter() - began

    return secs


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    """The median of each round's own ratio, and their range."""
    ratios = sorted(top / bottom for top, bottom in zip(tops, bottoms, strict=True))
    return f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
