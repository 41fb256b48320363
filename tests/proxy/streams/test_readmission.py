"""Streams on engines that tell their token ids. `tests/models/test_agents.py` has real ones."""

import asyncio
import itertools

import pytest

from baton_connector.wire.output import EMPTY_EVENT, OUTPUT_KEY, with_ids
from tests.support.answers import events_of, text_of
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import DONE
from tests.support.stand_in import event

_tokens = itertools.count(100)  # as if sampled: no two runs are alike


class Telling(Reporting):
    def __init__(self, dies_after=None, spelling=" {}", group=1):
        super().__init__(weights="w")
        self.abilities, self.behave = {"readmits": True}, self.write
        self.dies_after, self.spelling, self.group, self.made = dies_after, spelling, group, []

    async def write(self, seen, reply):
        earlier = seen.body["kv_transfer_params"][OUTPUT_KEY]
        await reply.start_stream()
        for token in earlier:
            await reply.chunk(self._event([token]))
        while len(earlier) + len(self.made) < seen.body["max_tokens"]:
            if len(self.made) == self.dies_after:
                await reply.chunk(event({"error": {"message": "It is busy.", "code": 503}}))
                return await reply.chunk(b"")
            self.made += (new := [next(_tokens) for _ in range(self.group)])
            if self.group > 1:  # as while a parser holds a token back
                await reply.chunk(with_ids(EMPTY_EVENT, new[:1]))
            await reply.chunk(with_ids(self._event(new), new[-1:]))
            await asyncio.sleep(0.001)
        await reply.chunk(event({"choices": [{"text": "", "finish_reason": "length"}]}) + DONE)
        return await reply.chunk(b"")

    def _event(self, tokens):
        return event({"choices": [{"text": "".join(map(self.spelling.format, tokens))}]})


async def ask(serve, engines):
    cluster = await serve(0, engines, decode_policy="round_robin")
    left, behaviours = iter(engines), [each.write for each in engines]
    for engine in engines:  # in the order of the list, whichever the proxy chooses
        engine.behave = lambda seen, reply: behaviours[engines.index(next(left))](seen, reply)
    response = await cluster.ask(stream=True, temperature=1, stop="never", max_tokens=12)
    assert ":baton" not in response.text
    return events_of(response.text)


@pytest.mark.parametrize("group", [1, 2])
async def test_each_engine_goes_on_from_the_tokens_of_all_before_it(serve, group):
    engines = [Telling(4, group=group), Telling(4), Telling(group=group)]
    text = text_of(await ask(serve, engines))
    assert text.split() == [str(token) for each in engines for token in each.made]
    assert len(text.split()) == 12


async def test_an_engine_that_parses_them_differently_ends_the_stream_and_alters_nothing(serve):
    engines = [Telling(4), Telling(spelling="<{}>"), Telling()]
    *sent, error, _ = await ask(serve, engines)
    assert (text_of(sent).split(), error["error"]["code"]) == (list(map(str, engines[0].made)), 502)
