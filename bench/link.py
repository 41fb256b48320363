"""Two hosts as network namespaces, and a link of a chosen speed between them. It needs root.

    prefill ---- the link ---- decode
         \\                    /
          +------ front -----+      the proxy and its clients, which the link does not slow

The calling thread moves to the front, and so do the processes that it starts.
"""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tests.support.deployed.networks import add_namespace, enter, ip, tool
from tests.support.engines import Host

HOSTS = {"prefill": "10.78.0.1", "decode": "10.78.0.2"}
DEVICE = "link0"

_FRONT = "10.78.0.3"
_PAYLOAD_SHARE = 1448 / 1514  # of a TCP segment with timestamps, on Ethernet
_LEAST_KV_BYTES = 64 << 10  # between two looks at the link; less is messages


class Link(contextlib.ExitStack):
    def __enter__(self) -> "Link":
        self._names = {name: f"baton-{os.getpid()}-{name}" for name in (*HOSTS, "front")}
        for namespace in self._names.values():
            add_namespace(self, namespace)
        prefill, decode, front = self._names.values()
        ip(prefill, f"link add {DEVICE} type veth peer name {DEVICE} netns {decode}")
        for host, address in HOSTS.items():
            own = self._names[host]
            ip(own, f"addr add {address}/24 dev {DEVICE}", f"link set {DEVICE} up")
            ip(own, f"link add front0 type veth peer name {host}0 netns {front}")
            ip(own, "link set front0 up", f"route add {_FRONT} dev front0 src {address}")
            ip(front, f"addr add {_FRONT}/32 dev {host}0", f"link set {host}0 up")
            ip(front, f"route add {address} dev {host}0")
        enter(front)
        return self

    def host(self, name: str) -> Host:
        return Host(HOSTS[name], (tool("ip"), "netns", "exec", self._names[name]))

    def carry(self, bytes_per_sec: float) -> None:
        """So many of TCP's payload, from prefill to decode."""
        rate = f"{round(8 * bytes_per_sec / _PAYLOAD_SHARE)}bit"
        shape = f"qdisc replace dev {DEVICE} root tbf rate {rate} burst 256kb latency 20ms"
        subprocess.run([tool("tc"), "-n", self._names["prefill"], *shape.split()], check=True)

    @contextlib.contextmanager
    def times_in_use(self) -> Iterator[list[float]]:
        """Looks every 10 ms, and lists the times by which KV had crossed since the last look."""
        times, is_over = [], threading.Event()

        def watch() -> None:
            enter(self._names["prefill"])
            earlier = _sent_bytes()
            while not is_over.wait(0.01):
                if (sent := _sent_bytes()) - earlier >= _LEAST_KV_BYTES:
                    times.append(time.monotonic())
                    earlier = sent

        (thread := threading.Thread(target=watch)).start()
        try:
            yield times
        finally:
            is_over.set()
            thread.join()


def _sent_bytes() -> int:
    counts = Path("/proc/thread-self/net/dev").read_text().partition(f"{DEVICE}:")[2]
    return int(counts.split()[8])
