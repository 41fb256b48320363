"""What Docker's network gives a container, without Docker: an address, and others' names."""

import contextlib
import ctypes
import os
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"
_GATEWAY = f"{_SUBNET}.1"


class Network(contextlib.ExitStack):
    """A namespace for each host, on a bridge in one more. That has a name server and no way out."""

    def __init__(self, folder):
        super().__init__()
        self.names, self._folder, self._count = {}, folder, 1
        self._prefix = f"baton-{os.urandom(4).hex()}"

    def __enter__(self):
        self._hub = hub = self._add("hub")
        ip(hub, "link add bridge0 type bridge", f"addr add {_GATEWAY}/24 dev bridge0")
        ip(hub, "link set bridge0 up")
        self._inside = self.enter_context(ThreadPoolExecutor(initializer=enter, initargs=[hub]))
        self._serve(hub, socketserver.UDPServer, (_GATEWAY, 53), _NameServer).network = self
        return self

    def join(self, *names):
        """A new host's address, which each of the names now also has."""
        self._count += 1
        address, cable = f"{_SUBNET}.{self._count}", f"veth{self._count}"
        own = self._add(address)
        ip(self._hub, f"link add {cable} type veth peer name eth0 netns {own}")
        ip(self._hub, f"link set {cable} master bridge0", f"link set {cable} up")
        ip(own, f"addr add {address}/24 dev eth0", "link set eth0 up")
        ip(own, f"route add default via {_GATEWAY}")
        self.names = self.names | {name: [*self.names.get(name, ()), address] for name in names}
        return address

    def leave(self, address):
        self.names = {name: [a for a in of if a != address] for name, of in self.names.items()}

    def host_name(self, address):
        return f"host-{address.rpartition('.')[2]}"

    def files(self, address):
        """Each with the place where that host is to find it."""
        (etc := self._folder / self.host_name(address)).mkdir()
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{address} {etc.name}\n")
        (etc / "resolv.conf").write_text(f"nameserver {_GATEWAY}\n")
        return [(file, f"/etc/{file.name}") for file in etc.iterdir()]

    def prefix(self, address):
        """Of a command that runs on that host."""
        return ["nsenter", f"--net=/run/netns/{self._prefix}-{address}"]

    def lend_port(self, address, port):
        """Have that port of the host's loopback lead to the same of this machine's."""
        where, kind = ("127.0.0.1", port), socketserver.ThreadingTCPServer
        self._serve(f"{self._prefix}-{address}", kind, where, _Relay).daemon_threads = True

    def client(self, url):
        inside = self._inside

        class Transport(httpx.HTTPTransport):
            def handle_request(self, request):  # a socket stays in the namespace it was made in
                return inside.submit(super().handle_request, request).result()

        return httpx.Client(base_url=url, transport=Transport(), timeout=300, trust_env=False)

    def _add(self, suffix):
        add_namespace(self, name := f"{self._prefix}-{suffix}")
        return name

    def _serve(self, namespace, kind, *arguments):
        with ThreadPoolExecutor(1, initializer=enter, initargs=[namespace]) as inside:
            server = self.enter_context(inside.submit(kind, *arguments).result())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return server


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.server_address) as outside:
            threading.Thread(target=_copy, args=(outside, self.request), daemon=True).start()
            _copy(self.request, outside)


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class _NameServer(socketserver.BaseRequestHandler):
    """Answers for A records, with the header, question and answers of RFC 1035, section 4.1."""

    def handle(self):
        query, connection = self.request
        end = query.index(0, 12)
        name, question = query[13:end].decode(), query[12 : end + 5]  # names here have one label
        known = self.server.network.names.get(name, [])
        found = known if question[-4:-2] == b"\0\1" else []
        flags = 0x8580 if known else 0x8583  # an answer, or no such name
        reply = query[:2] + struct.pack("!5H", flags, 1, len(found), 0, 0) + question
        for address in found:
            reply += struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        connection.sendto(reply, self.client_address)


def tool(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or name


def add_namespace(stack, name):
    """It is deleted when the `ExitStack` closes."""
    subprocess.run([tool("ip"), "netns", "add", name], check=True, capture_output=True)
    stack.callback(subprocess.run, [tool("ip"), "netns", "delete", name], check=True)
    ip(name, "link set lo up")


def ip(namespace, *commands):
    for command in commands:
        subprocess.run(
            [tool("ip"), "-n", namespace, *command.split()], check=True, capture_output=True
        )


def enter(namespace):
    """Moves the calling thread alone."""
    with Path("/run/netns", namespace).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")
