"""The block index, fed in vLLM's wire format. `tests/models/test_fleet.py` has real engines."""

import asyncio

import msgspec
import pytest
import zmq

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.kv_events import read_events, read_sources
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.prefixes.blocks import BlockIndex
from baton_proxy.scheduler.prefixes.caches import Caches
from tests.support.simulated.reporting import Reporting
from tests.support.waiting import eventually

IDS = list(range(100, 117))  # four blocks of 4, and one token


def stored(first, last, ids=IDS, **more):
    parent = first - 1 if first else None
    return {
        "type": "BlockStored",
        "block_hashes": list(range(first, last)),
        "parent_block_hash": parent,
        "token_ids": ids[4 * first : 4 * last],
        "block_size": 4,
        "medium": "GPU",
        **more,
    }


def removed(*hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **more}


def batch(*events):
    return msgspec.msgpack.encode([0.0, events, 0])


def cached(*events, ids=IDS, model="base", salt=None, index=None):
    index, engine = index if index is not None else BlockIndex(), Engine("e:1", Role.PREFILL)
    engine.mark_healthy({"base": {"parent": None}, "adapter": {"parent": "base"}})
    index.apply(engine, read_events(batch(*events)))
    return index.find([engine], ids, model, salt).get(engine)


def test_blocks_come_and_go():
    assert cached(stored(0, 2), stored(2, 4)) == 16
    assert cached(stored(0, 4), ids=IDS[:16]) == 12  # the last token is always computed
    assert cached(stored(0, 4), ids=[*IDS[:9], 0, *IDS[10:]]) == 8
    assert cached(stored(0, 4), removed(3, 2, 77)) == 8
    assert cached(stored(0, 4), stored(3, 4), removed(3)) == 16  # one of two copies
    assert cached(stored(0, 4), {"type": "AllBlocksCleared"}, {"type": "FromTheFuture"}) == 0
    assert cached(["BlockStored", [0], None, IDS[:4], 4, None, "GPU"]) == 4


def test_blocks_with_equal_tokens_and_other_images_leave_no_entry_behind():
    events = []
    for number in range(10, 50, 2):
        events += [stored(0, 1, block_hashes=[name]) for name in (number, number + 1)]
        events.append(removed(number, number + 1))
    assert cached(*events, index=BlockIndex(max_blocks=8)) == 0
    assert cached(*events, stored(0, 4), index=BlockIndex(max_blocks=8)) == 16
    assert cached(*events[:2], removed(10)) == 4


def test_salts_and_adapters_stay_apart():
    salted = stored(0, 4, extra_keys=[["pepper"], None, None, None])
    assert [cached(salted, salt=salt) for salt in ("pepper", "sugar", None)] == [16, 0, 0]
    tuned = stored(0, 4, lora_name="adapter", extra_keys=[["adapter"]] * 4)
    assert [cached(tuned, model=model) for model in ("adapter", "base")] == [16, 0]
    assert cached(stored(0, 4), model="adapter") == 0


def test_blocks_behind_a_prefix_from_before_the_proxy_listened_are_found():
    assert cached(stored(2, 3), stored(3, 4)) == 16
    assert cached(stored(2, 4), removed(3, 2)) == 0
    assert cached(stored(2, 4), salt="pepper") == 0


def test_other_media_and_cache_groups_are_left_out():
    assert cached(stored(0, 4, medium="CPU")) is None
    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    assert cached(stored(0, 4, **window), stored(0, 3, **full), removed(0, group_idx=0)) == 12
    assert cached(stored(0, 4, **window)) is None


def test_the_index_is_bounded():
    index = BlockIndex(max_blocks=3)
    assert (cached(stored(0, 4), index=index), len(index)) == (12, 3)


@pytest.mark.parametrize(
    "typed", ["e:1=tcp://e:5557", " HTTP://E:1/ = TCP://e:5557/\n", "http://e:1/v1=e:5557"]
)
def test_a_source_is_read_as_people_type_it(typed):
    assert read_sources([typed]) == {"http://e:1": "tcp://e:5557"}


@pytest.mark.parametrize("typed", ["e:1", "e:1=tcp://*:5557", "e:1=udp://e:1", "e:1=e:1,e:2"])
def test_a_bad_source_is_refused(typed):
    with pytest.raises(ValueError, match="--kv-event-source"):
        read_sources([typed])


def test_events_are_not_trusted_while_tokenize_renders_prompts_differently():
    caches, engine, prompt = Caches(), Engine("e:1", Role.PREFILL), Prompt(b"text")
    caches.blocks.apply(engine, read_events(batch(stored(0, 4))))
    prompt.take_ids(IDS, salt=None)

    def missing_after(counted, times):
        for _ in range(times):
            caches.count(prompt, "m", counted)
        hits = caches.find([engine], Demand("m", None, prompt))
        return {each: hit.missing for each, hit in hits.items()}

    assert [missing_after(20, times) for times in (1, 1, 5)] == [{engine: 1}, {engine: 1}, {}]
    assert missing_after(17, 1) == {engine: 1}


class Publishing(Reporting):
    """Its tokens are its prompt's bytes."""

    async def start(self):
        self.socket = zmq.Context.instance().socket(zmq.XPUB)
        self.socket.linger, self.number, self.tokenizes = 0, 0, True
        self.endpoint = f"tcp://127.0.0.1:{self.socket.bind_to_random_port('tcp://127.0.0.1')}"
        return await super().start()

    def publish(self, payload):
        self.socket.send_multipart([b"", self.number.to_bytes(8, "big"), payload])
        self.number += 1

    def kill(self):
        self.socket.close()
        super().kill()

    async def answer(self, seen, reply):
        if seen.path != "/tokenize":
            return await super().answer(seen, reply)
        self.seen.remove(seen)
        tokens = list(seen.body["prompt"].encode())
        return await reply.json({"tokens": tokens}, 200 if self.tokenizes else 500)


async def test_the_proxy_follows_events_through_garbage_and_gaps(serve):
    first = await serve(prefill=[Publishing(), Publishing()])
    sources = [f"{engine.url}={engine.endpoint}" for engine in first.prefills]
    cluster = await serve(like=first, kv_event_source=sources)
    holder, text = cluster.prefills[1], "a" * 41
    blocks = cluster.proxy.scheduler.world.caches.blocks
    await eventually(lambda: holder.socket.poll(0))  # it has a subscriber
    holder.publish(b"garbage")
    holder.publish(batch(stored(0, 10, list(text.encode()))))
    await eventually(lambda: len(blocks) == 10)
    assert (await cluster.workers())[holder.url]["follows_kv_events"]
    for _ in range(3):
        await cluster.ask(prompt=text)
    assert [len(engine.seen) for engine in cluster.prefills] == [0, 3]
    for engine in cluster.prefills:
        engine.tokenizes = False
    responses = await asyncio.gather(*(cluster.ask(prompt=text) for _ in range(3)))
    assert {response.status_code for response in responses} == {200}
    holder.number += 1  # the lost batch may have evicted anything
    holder.publish(batch())
    await eventually(lambda: len(blocks) == 0)
