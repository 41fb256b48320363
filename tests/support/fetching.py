"""Plays the proxy for scheduled engines that fetch each other's cached prefixes."""

import random
import time

from baton_connector.wire.fetching import write_hint
from baton_connector.wire.ticket import new_lease_id
from tests.support.scheduled import prompt, run_until_idle, unique


def card_of(engine):
    """Its first step tells it."""
    if not engine.told["cards"]:
        answer(engine, [1])
    return engine.told["cards"][-1]


def hint_for(*holders, patience_secs=60, is_move=False, num_tokens=0):
    cards = [card_of(each) for each in holders]
    return write_hint(new_lease_id(), cards, patience_secs, is_move, num_tokens)


def run(engines, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the schedulers are stuck"
        for engine in engines:
            engine.step()
        time.sleep(0.001)


def answer(engine, tokens, max_tokens=1, **inputs):
    engine.add(unique("whole"), tokens, None, max_tokens, **inputs)
    run_until_idle(engine)


def fetch(reader, holder, tokens, **inputs):
    """Run a prompt to its first token. Return the tokens that were fetched, and computed."""
    hint, name = hint_for(holder), unique("fetching")
    before = sum(reader.told["fetched_tokens"]), reader.computed
    reader.add(name, tokens, hint, **inputs)
    run_until_idle(reader, holder)
    assert str(reader.endings[name].finish_reason) == "length"
    return sum(reader.told["fetched_tokens"]) - before[0], reader.computed - before[1]


def random_fetches(engines, seed, lengths, count=40):
    """Prompts that share prefixes and name any holders, with hand-overs, aborts and preemptions."""
    chance, readings, answers, left = random.Random(seed), {}, {}, set()
    for engine in engines:
        card_of(engine)

    def step():
        for one in engines:
            one.step()
            for name in readings.keys() & one.endings.keys():
                other = answers[decoding := unique("answer")] = chance.choice(engines)
                other.add(decoding, readings.pop(name), one.endings[name].kv_transfer_params, 4)
        time.sleep(0.001)

    def loads():
        return sum(engine.told["fetches"].count("loaded") for engine in engines)

    number = 0
    while (number := number + 1) <= count or loads() < 5:  # which also depends on threads
        assert number < 10 * count
        one = chance.choice(engines)
        others = chance.sample([each for each in engines if each is not one], chance.randint(1, 2))
        tokens = prompt(chance.randrange(1 + number // 4), chance.choice(lengths))
        if chance.random() < 0.3:  # as a chat template can change an earlier token
            tokens[chance.randrange(len(tokens))] = 6
        if chance.random() < 0.3:
            readings[name := unique("reading")] = tokens
            one.add(name, tokens, {"do_remote_decode": True, **hint_for(*others)})
        else:
            answers[name := unique("whole")] = one
            one.add(name, tokens, hint_for(*others), chance.randint(1, 9), chance.randrange(3))
        for _ in range(chance.randrange(14)):
            step()
            if (roll := chance.random()) < 0.03 and name in answers:
                left.add(name)
                one.abort(name)
            elif roll < 0.05:
                one.preempt_last()
    run([], lambda: step() or not readings)
    run_until_idle(*engines)
    ended = {name: one.endings[name] for name, one in answers.items() if name not in left}
    assert {str(ending.finish_reason) for ending in ended.values()} == {"length"}
    assert [engine.recomputes for engine in engines] == [[]] * len(engines)
