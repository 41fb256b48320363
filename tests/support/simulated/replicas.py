"""Linked replicas in the test's own loop, with a wire between each two that can be cut."""

import asyncio
import contextlib

from tests.support.waiting import eventually

ADMIN_KEY = "the-admin-key"
ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}


class Wire:
    """Relays TCP to a port, and keeps what it has carried. While it is cut, nothing arrives."""

    def __init__(self, port):
        self.carried, self.is_cut = bytearray(), False
        self.alter = lambda data: data  # on its way to the port
        self._port, self._writers = port, set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    def heal(self):
        """What was open has lost bytes, and so has been given up by one end or the other."""
        self.is_cut = False
        self._reset()

    def close(self):
        self._server.close()
        self._reset()

    def _reset(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers |= (both := {writer, far_writer})
            there = self._pump(reader, far_writer, lambda data: self.alter(data))
            await asyncio.gather(there, self._pump(far_reader, writer, bytes))
            self._writers -= both

    async def _pump(self, reader, writer, alter):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if not (self.is_cut or writer.is_closing()):
                    self.carried += data
                    writer.write(alter(data))
        if not self.is_cut:
            writer.close()


class Replicas(list):
    """The replicas that run, oldest first. Each dials those that ran before it."""

    def __init__(self, serve, stack, **settings):
        self._serve, self._stack, self._settings = (
            serve,
            stack,
            {"admin_key": ADMIN_KEY, **settings},
        )
        self._like, self.wires = None, {}

    async def add(self, **settings):
        wires = {id(each): await Wire(each.http.base_url.port).start() for each in self}
        peer = tuple(wire.url for wire in wires.values())
        given = {"peer": peer, **self._settings, **settings}
        if self._like is not None:  # whose engines are running
            given = {"like": self._like, **given, "both": 0}
            given.setdefault("engine", self._like.proxy.settings.engine)
        new = await self._serve(**given)
        self._like = self._like or new
        for other, wire in wires.items():
            self._stack.callback(wire.close)
            self.wires[other, id(new)] = wire
        self.append(new)
        await self.linked()
        return new

    def wires_of(self, replica):
        return [wire for ends, wire in self.wires.items() if id(replica) in ends]

    def cut_off(self, replica):
        for wire in self.wires_of(replica):
            wire.is_cut = True

    async def heal(self, replica):
        for wire in self.wires_of(replica):
            wire.heal()
        await self.linked()

    async def stop(self, replica):
        """As SIGTERM does."""
        self.remove(replica)
        await replica.stop()

    async def kill(self, replica):
        """Its peers see it vanish without a word, and so do its clients."""
        self.remove(replica)
        for wire in self.wires_of(replica):
            wire.close()
        for connection in list(replica.server.server_state.connections):
            connection.transport.abort()
        await replica.stop()

    async def linked(self):
        def agree():
            peers = [each.proxy.peers for each in self]
            deciders = {(each.decider.hello if each.decider else each.me).id for each in peers}
            return len(deciders) == 1 and all(len(each.linked) == len(self) - 1 for each in peers)

        await eventually(agree)
        await eventually(lambda: all(each.proxy._joining.is_done.is_set() for each in self))

    @property
    def decider(self):
        (found,) = (each for each in self if each.proxy.peers.decider is None)
        return found

    async def settled(self):
        """Wait until nothing is counted on any replica."""
        for each in self:
            await each.settled()
            proxy = each.proxy
            await eventually(lambda p=proxy: not any(team.running for team in p.teams.values()))
            await eventually(lambda p=proxy: not p.scheduler._entries)
            assert not any(e.foreign_legs or any(e.foreign_loads.values()) for e in proxy.fleet)
