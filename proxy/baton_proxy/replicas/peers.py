"""Knows the replicas that this one is linked with, carries messages to them, and says who decides.

There is no consensus. Each replica takes the one that has been in the cluster longest, among itself
and its peers, to be the decider, and any replica decides for whoever asks it. Two deciders cost
only efficiency.
"""

import asyncio
import functools
import logging
import operator
import secrets
from collections.abc import Callable
from itertools import count
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from baton_proxy.replicas.messages import Answer, AnyQuery, Hello, Message, Ping, Query, Question
from baton_proxy.scheduler.driver import Timer

logger = logging.getLogger(__name__)

_M = TypeVar("_M", bound=Message | Query)
_T = TypeVar("_T")

TICK_SECS = 0.25  # each replica says something this often
_SILENT_TICKS = 7  # counted, and not timed, so that a replica's own pause blames no peer
# News that no decision waits for is gathered for this long, which saves both sides system calls.
_GATHER_SECS = 0.005

_encode = msgspec.json.Encoder().encode
_decode: Callable[[bytes], list[Any]] = msgspec.json.Decoder(
    functools.reduce(operator.or_, Message.__subclasses__())
).decode_lines


class Channel(Protocol):
    """One connection to a peer. It is `opened` in `Peers`, which gets its data and its end."""

    order: bytes  # equal at both ends, which keep the lower of two channels between them
    peer_id: str  # set by `Peers`

    def write(self, data: bytes) -> None: ...

    def close(self, problem: str) -> None: ...


class Peer:
    """Another replica, for as long as one channel to it lasts."""

    def __init__(self, hello: Hello, channel: Channel, peers: "Peers") -> None:
        self.hello, self.channel, self._call_later = hello, channel, peers.call_later
        self.silent_ticks = 0
        self.questions: dict[int, asyncio.Future[bytes | None]] = {}
        self._lines: list[bytes] = []
        self._timer: Timer | None = None
        self._is_hurried = False

    def send(self, message: Message, is_urgent: bool = True) -> None:
        self.send_line(_encode(message), is_urgent)

    def send_line(self, line: bytes, is_urgent: bool) -> None:
        self._lines.append(line)
        if self._timer is None or (is_urgent and not self._is_hurried):
            if self._timer is not None:
                self._timer.cancel()
            self._is_hurried = is_urgent
            self._timer = self._call_later(0 if is_urgent else _GATHER_SECS, self.flush)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            lines, self._lines, self._timer = self._lines, [], None
            self.channel.write(b"\n".join(lines))


class Peers:
    def __init__(
        self,
        name: str,
        release: str,
        wall_clock: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], Timer],
    ) -> None:
        self.call_later, self._wall_clock = call_later, wall_clock
        self.me = Hello(secrets.token_hex(8), name, release, wall_clock())
        self.linked: dict[str, Peer] = {}  # by id
        self.decider: Peer | None = None  # None while this replica decides
        self.on_linked: list[Callable[[Peer], None]] = []
        self.on_lost: list[Callable[[Peer], None]] = []
        self.on_new_decider: list[Callable[[], None]] = []
        self.on_tick: list[Callable[[], None]] = []  # while it has peers
        self._handlers: dict[type, Callable[[Peer, Any], object]] = {}
        self._serials = count()
        self.handle(Hello, self._take_hello)
        self.handle(Question, self._take_question)
        self.handle(Answer, self._take_answer)
        self.handle(Ping, lambda peer, ping: None)

    def handle(self, kind: type[_M], handler: Callable[[Peer, _M], object]) -> None:
        """Say what takes a kind of message. For a `Query`, what it returns is the answer."""
        self._handlers[kind] = handler

    def tell(self, message: Message, is_urgent: bool = False, but: Peer | None = None) -> None:
        """Send a message to every peer. If it `is_urgent`, the decider gets it at once."""
        line, may_exit = _encode(message), self.me.is_leaving
        for peer in self.linked.values():
            if peer is not but:
                peer.send_line(line, may_exit or (is_urgent and peer is self.decider))

    async def ask(self, peer: Peer, query: AnyQuery, shape: type[_T]) -> _T | None:
        """Return a peer's answer, or None if the peer is lost first."""
        if self.linked.get(peer.hello.id) is not peer:
            return None
        serial = next(self._serials)
        answered = peer.questions[serial] = asyncio.get_running_loop().create_future()
        peer.send(Question(serial, query))
        try:
            body = await answered
        finally:
            del peer.questions[serial]
        return None if body is None else msgspec.json.decode(body, type=shape)

    async def ask_all(self, query: AnyQuery, shape: type[_T]) -> dict[Peer, _T]:
        peers = [*self.linked.values()]
        answers = await asyncio.gather(*(self.ask(peer, query, shape) for peer in peers))
        return {peer: each for peer, each in zip(peers, answers, strict=True) if each is not None}

    def tick(self) -> None:
        """Drop the peers that have fallen silent, and speak. Call it every `TICK_SECS`."""
        for peer in [*self.linked.values()]:
            peer.silent_ticks += 1
            if peer.silent_ticks > _SILENT_TICKS:
                peer.channel.close("it has fallen silent")
        for listener in self.on_tick if self.linked else ():
            listener()

    def step_down(self) -> None:
        """Let any replica that is not shutting down decide before this one."""
        self.me = replace(self.me, is_leaving=True)
        self.tell(self.me)
        self._choose_decider()

    # What channels report

    def opened(self, channel: Channel) -> None:
        channel.write(_encode(self.me))

    def receive(self, channel: Channel, data: bytes) -> None:
        """Take a channel's messages. If this raises, the channel must be closed."""
        for message in _decode(data):
            if not channel.peer_id:
                self._link(channel, message)
            if (peer := self._peer_on(channel)) is None:
                return
            peer.silent_ticks = 0
            self._handlers[type(message)](peer, message)

    def closed(self, channel: Channel, problem: str) -> None:
        if (peer := self._peer_on(channel)) is None:
            return
        del self.linked[peer.hello.id]
        level = logging.INFO if peer.hello.is_leaving or self.me.is_leaving else logging.WARNING
        logger.log(
            level if problem else logging.DEBUG, "lost replica %s: %s", peer.hello.name, problem
        )
        for answered in peer.questions.values():
            if not answered.done():
                answered.set_result(None)
        for listener in self.on_lost:
            listener(peer)
        if problem and not self.linked:
            # It may be this one that froze or was cut off, and the others then know more.
            self.me = replace(self.me, since=self._wall_clock())
        self._choose_decider()

    def _peer_on(self, channel: Channel) -> Peer | None:
        peer = self.linked.get(channel.peer_id)
        return peer if peer is not None and peer.channel is channel else None

    def _link(self, channel: Channel, hello: Hello) -> None:
        channel.peer_id, known = hello.id, self.linked.get(hello.id)
        if hello.id == self.me.id or (known and known.channel.order < channel.order):
            channel.close("")
            return
        if known is not None:  # both have dialled
            known.channel.close("")
        else:
            logger.info("linked with replica %s", hello.name)
        peer = self.linked[hello.id] = Peer(hello, channel, self)
        peer.send(self.me)  # which may have changed since the channel opened
        for listener in self.on_linked:
            listener(peer)

    def _take_hello(self, peer: Peer, hello: Hello) -> None:
        peer.hello = hello
        self._choose_decider()

    def _take_question(self, peer: Peer, question: Question) -> None:
        answer = self._handlers[type(question.query)](peer, question.query)
        peer.send(Answer(question.serial, msgspec.Raw(_encode(answer))))

    def _take_answer(self, peer: Peer, answer: Answer) -> None:
        if (answered := peer.questions.get(answer.serial)) is not None and not answered.done():
            answered.set_result(bytes(answer.body))

    def _choose_decider(self) -> None:
        hellos = [self.me, *(peer.hello for peer in self.linked.values())]
        first = min(hellos, key=lambda each: (each.is_leaving, each.since, each.id))
        if (decider := self.linked.get(first.id)) is not self.decider:
            self.decider = decider
            logger.info("%s decides now", f"replica {first.name}" if decider else "this replica")
            for listener in self.on_new_decider:
                listener()
