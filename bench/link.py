"""Two hosts as network namespaces, and links of a chosen speed between them. It needs root.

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
    def __init__(self, count: int = 1) -> None:
        """The links after the first, if `count` asks for any, each have a subnet of their own."""
        super().__init__()
        self._devices = [f"link{number}" for number in range(count)]

    def __enter__(self) -> "Link":
        self._names = {name: f"baton-{os.getpid()}-{name}" for name in (*HOSTS, "front")}
        for namespace in self._names.values():
            add_namespace(self, namespace)
        prefill, decode, front = self._names.values()
        for device in self._devices:
            ip(prefill, f"link add {device} type veth peer name {device} netns {decode}")
        for host, address in HOSTS.items():
            own = self._names[host]
            for device, each in zip(self._devices, self.addresses(host), strict=True):
                ip(own, f"addr add {each}/24 dev {device}", f"link set {device} up")
            ip(own, f"link add front0 type veth peer name {host}0 netns {front}")
            ip(own, "link set front0 up", f"route add {_FRONT} dev front0 src {address}")
            ip(front, f"addr add {_FRONT}/32 dev {host}0", f"link set {host}0 up")
            ip(front, f"route add {address} dev {host}0")
        enter(front)
        return self

    def host(self, name: str) -> Host:
        return Host(HOSTS[name], (tool("ip"), "netns", "exec", self._names[name]))

    @contextlib.contextmanager
    def on(self, name: str) -> Iterator[None]:
        """Have the sockets that this thread makes belong to one of the hosts."""
        enter(self._names[name])
        try:
            yield
        finally:
            enter(self._names["front"])

    def addresses(self, name: str) -> list[str]:
        return [HOSTS[name].replace(".0.", f".{number}.") for number in range(len(self._devices))]

    def carry(self, bytes_per_sec: float, number: int = 0) -> None:
        """So many of TCP's payload, from prefill to decode, on one of the links."""
        rate, device = f"{round(8 * bytes_per_sec / _PAYLOAD_SHARE)}bit", self._devices[number]
        shape = f"qdisc replace dev {device} root tbf rate {rate} burst 256kb latency 20ms"
        subprocess.run([tool("tc"), "-n", self._names["prefill"], *shape.split()], check=True)

    def unplug(self, number: int) -> None:
        ip(self._names["prefill"], f"link set {self._devices[number]} down")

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
