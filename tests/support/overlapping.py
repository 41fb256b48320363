"""Plays the proxy for scheduled engines whose legs overlap, over the real control socket."""

import itertools
import random
import time

import msgspec
import zmq

from baton_connector.wire.messages import NEWS, Begun, Release, Watch, seal
from baton_connector.wire.ticket import ask_for_ticket, new_lease_id
from tests.support.scheduled import prompt, run_until_idle, unique
from tests.support.waiting import until


class Split:
    def __init__(self, tokens, max_tokens):
        self.tokens, self.max_tokens = tokens, max_tokens
        self.name, self.id, self.early_id = unique("reading"), new_lease_id(), new_lease_id()
        self.answer = self.ticket_id = None  # of its decode leg
        self.is_withdrawn = False


class Front:
    def __init__(self, prefill, decode):
        self.prefill, self.decode, self.open, self.answers = prefill, decode, {}, []
        self.withdrawals = 0
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger = 1000
        prefill.add(name := unique("first"), [1], None)  # its first step tells its port
        while name not in prefill.endings or prefill.control is None:
            prefill.step()
        self._socket.connect("tcp://{}:{}".format(*prefill.control))

    def close(self):
        self._context.destroy()

    def ask(self, tokens, max_tokens=3, priority=0):
        split = Split(tokens, max_tokens)
        self.open[split.early_id] = split
        self._socket.send(seal(Watch(split.early_id)))
        self.prefill.add(split.name, tokens, ask_for_ticket(split.id, split.early_id), 1, priority)
        return split

    def leave(self, split):
        del self.open[split.early_id]
        self.prefill.abort(split.name)
        self._hang_up(split)
        for lease_id in (split.id, split.early_id):
            self._socket.send(seal(Release(lease_id)))

    def listen(self, wait_ms=0):
        while self._socket.poll(wait_ms):
            news, wait_ms = NEWS.unsigned(self._socket.recv()), 0
            if (split := self.open.get(news.lease_id)) is None or split.is_withdrawn:
                continue
            if not isinstance(news, Begun):
                self.withdrawals, split.is_withdrawn = self.withdrawals + 1, True
                self._hang_up(split)
            elif split.answer is None:
                self._send(split, msgspec.json.decode(news.kv_transfer_params))
        for split in [s for s in self.open.values() if s.name in self.prefill.endings]:
            params = self.prefill.endings[split.name].kv_transfer_params
            if params and params["baton"]["lease_id"] != split.ticket_id:
                self._hang_up(split)
                self._send(split, params)
            self.answers.append(self.open.pop(split.early_id).answer)

    def running(self):
        """The one that the prefill engine would preempt first."""
        last = [request.request_id for request in self.prefill.scheduler.running[-1:]]
        return next((split for split in self.open.values() if split.name in last), None)

    def step(self):
        self.prefill.step()
        self.listen(wait_ms=1)
        self.decode.step()

    def run(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the schedulers are stuck"
            self.step()

    def finish(self):
        self.run(lambda: not self.open)
        run_until_idle(self.prefill, self.decode)

    def follow(self, tokens, priority=0):
        """Return once the decode engine's rank waits for the prompt's first chunk."""
        split = self.ask(tokens, priority=priority)
        self.prefill.step()
        until(lambda: self.listen() or self.decode.step() or self.prefill.readers())
        return split

    def _send(self, split, params):
        split.answer, split.ticket_id = unique("answer"), params["baton"]["lease_id"]
        self.decode.add(split.answer, split.tokens, params, split.max_tokens)

    def _hang_up(self, split):
        if split.answer is not None:
            self.decode.abort(split.answer)
            split.answer = None


def random_overlaps(front, seed, lengths, count=30):
    """Prompts that share prefixes, lose their blocks to others, and are left on either side."""
    prefill, decode, chance, left = front.prefill, front.decode, random.Random(seed), set()
    doomed = set()
    # What is preempted or early depends on threads too, so it goes on until both have happened.
    for number in itertools.count():
        if number >= count and min(front.withdrawals, decode.early_loads) >= 3:
            break
        assert number < 10 * count, (front.withdrawals, decode.early_loads)
        tokens = prompt(chance.randrange(20), chance.choice(lengths))
        split = front.ask(tokens, chance.randint(1, 6), priority=chance.randrange(1, 3))
        if chance.random() < 0.4:
            doomed.add(split)
        if chance.random() < 0.2:  # it finds whatever earlier loads have left in the prefix cache
            decode.add(f"whole-{number}", tokens, None)
        for _ in range(chance.randrange(2 * len(tokens) // prefill.chunk_tokens + 4)):
            front.step()
            if (roll := chance.random()) < 0.01 and front.open:
                front.leave(chance.choice(list(front.open.values())))
            elif roll < 0.02 and decode.scheduler.requests:
                left.add(victim := chance.choice(list(decode.scheduler.requests)))
                decode.abort(victim)
            elif roll < 0.4 and (split := front.running()) in doomed:
                doomed.remove(split)
                prefill.preempt_last()
                prefill.add(unique("other"), prompt(30 + number, prefill.chunk_tokens), None)
    front.finish()
    assert set(front.answers) <= left | set(decode.endings)
    assert not decode.recomputes
