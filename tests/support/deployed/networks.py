"""What Docker's network gives a container, without Docker: an address, and others' names.

`Namespaces` is the real thing and needs root. `Loopback` comes as near as any user can.
"""

import contextlib
import ctypes
import json
import os
import random
import re
import shutil
import socket
import socketserver
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

_CLONE_NEWNET = 0x40000000
# As Docker does. The mounts are private to the process, so no file of the machine changes.
_ENTER = """
mount --bind "$1/resolv.conf" /etc/resolv.conf && mount --bind "$1/hosts" /etc/hosts &&
mount -t tmpfs -o "size=$2" shm /dev/shm && hostname "${1##*/}" && shift 2 && exec "$@"
"""
_SITECUSTOMIZE = """
import json, pathlib, socket, uvloop

def addresses(host):
    names = json.loads(pathlib.Path(__file__).with_name("names.json").read_text())
    return names.get(host.decode() if isinstance(host, bytes) else host) or [host]

def getaddrinfo(host, *args, real=socket.getaddrinfo, **kwargs):
    return [found for each in addresses(host) for found in real(each, *args, **kwargs)]

def resolving(real):
    def method(loop, *args, **kwargs):
        words = [addresses(each)[0] if isinstance(each, str | bytes) else each for each in args]
        return real(loop, *words, **kwargs)
    return method

socket.getaddrinfo = getaddrinfo
uvloop.Loop.getaddrinfo = resolving(uvloop.Loop.getaddrinfo)
uvloop.Loop.create_connection = resolving(uvloop.Loop.create_connection)
"""


def best_network(folder):
    try:
        return Namespaces(folder)
    except (OSError, subprocess.CalledProcessError):
        return Loopback(folder)


class _Network(contextlib.ExitStack):
    def __init__(self, folder, subnet):
        super().__init__()
        self.names, self._folder, self._subnet, self._count = {}, folder, subnet, 1

    def join(self, *names):
        """A new host's address, which each of the names now also has."""
        self._count += 1
        address = f"{self._subnet}.{self._count}"
        self._attach(address)
        self._publish(self.names | {name: [*self.names.get(name, ()), address] for name in names})
        return address

    def leave(self, address):
        self._publish({name: [a for a in of if a != address] for name, of in self.names.items()})

    def _publish(self, names):
        self.names = names


class Namespaces(_Network):
    """A namespace for each host, on a bridge in one more. That has a name server and no way out."""

    def __init__(self, folder):
        super().__init__(folder, "10.77.0")
        self._prefix, self._gateway = f"baton-{os.urandom(4).hex()}", f"{self._subnet}.1"
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self):
        self._hub = hub = self._add("hub")
        ip(hub, "link add bridge0 type bridge", f"addr add {self._gateway}/24 dev bridge0")
        ip(hub, "link set bridge0 up")
        self._inside = self.enter_context(ThreadPoolExecutor(initializer=enter, initargs=[hub]))
        address = (self._gateway, 53)
        server = self._inside.submit(socketserver.UDPServer, address, _NameServer).result()
        self.enter_context(server).network = self
        self._inside.submit(server.serve_forever)
        self.callback(server.shutdown)
        subprocess.run(self.command(self.join(), ["true"]), check=True, capture_output=True)

    def _add(self, suffix):
        name = f"{self._prefix}-{suffix}"
        add_namespace(self, name)
        return name

    def _attach(self, address):
        own, cable, name = self._add(address), f"veth{self._count}", _host_name(address)
        ip(self._hub, f"link add {cable} type veth peer name eth0 netns {own}")
        ip(self._hub, f"link set {cable} master bridge0", f"link set {cable} up")
        ip(own, f"addr add {address}/24 dev eth0", "link set eth0 up")
        ip(own, f"route add default via {self._gateway}")
        (etc := self._folder / name).mkdir()
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        (etc / "resolv.conf").write_text(f"nameserver {self._gateway}\n")

    def command(self, address, words, shm_bytes=64 << 20):
        own = f"{self._prefix}-{address}"
        inside = [tool("ip"), "netns", "exec", own, "unshare", "--mount", "--uts"]
        etc = self._folder / _host_name(address)
        return [*inside, "sh", "-c", _ENTER, "sh", str(etc), str(shm_bytes), *words]

    def environment(self, address, variables):
        return variables

    def prometheus_config(self, config):
        return config

    def client(self, url):
        inside = self._inside

        class Transport(httpx.HTTPTransport):
            def handle_request(self, request):  # a socket stays in the namespace it was made in
                return inside.submit(super().handle_request, request).result()

        return httpx.Client(base_url=url, transport=Transport(), timeout=300, trust_env=False)


class Loopback(_Network):
    """Hosts share one interface, so each is told to keep to its own address. Names are answered
    within Python's look-ups, and replaced by addresses for the programs that do their own."""

    def __init__(self, folder):
        super().__init__(folder, f"127.{random.randrange(1, 255)}.{random.randrange(256)}")
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)

    def _attach(self, address):
        pass

    def _publish(self, names):
        super()._publish(names)
        (new := self._folder / "names.new").write_text(json.dumps(names))
        new.replace(self._folder / "names.json")

    def _resolved(self, word):
        name, colon, port = word.partition(":")
        return f"{self.names[name][0]}:{port}" if colon and self.names.get(name) else word

    def command(self, address, words, shm_bytes=None):
        return [re.sub(r"0\.0\.0\.0|127\.0\.0\.1\b", address, word) for word in words]

    def environment(self, address, variables):
        own = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": "lo", "BATON_KV_TRANSPORT": "tcp"}
        given = {name: self._resolved(value) for name, value in variables.items()}
        return given | own | {"PYTHONPATH": str(self._folder)}

    def prometheus_config(self, config):
        for job in config["scrape_configs"]:
            groups = job.setdefault("static_configs", [])
            for group in groups:
                group["targets"] = [self._resolved(target) for target in group["targets"]]
            for source in job.pop("dns_sd_configs", ()):
                for name in source["names"]:
                    targets = [f"{address}:{source['port']}" for address in self.names[name]]
                    groups.append({"targets": targets, "labels": {"__meta_dns_name": name}})
        return config

    def client(self, url):
        return httpx.Client(base_url=url, timeout=300, trust_env=False)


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


def _host_name(address):
    return f"host-{address.rpartition('.')[2]}"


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
