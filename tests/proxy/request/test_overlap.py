"""The decode leg beside the prefill leg, on stand-ins with real control sockets."""

import asyncio

import pytest

from tests.support.outside.collector import Collector, attributes
from tests.support.simulated.early import EarlyPrefill, GatedDecode
from tests.support.simulated.reporting import next_reports
from tests.support.stand_in import WITH_USAGE, event
from tests.support.waiting import eventually, free_port


@pytest.fixture
def begin(serve):
    """Returns once a request's decode leg has come, with its prefill still running."""

    async def start(prefills=1, decodes=1, stream=True, behave=None, holds=False, **settings):
        prefill_pool = [EarlyPrefill() for _ in range(prefills)]
        decode_pool = [GatedDecode() for _ in range(decodes)]
        decode_pool[0].behave = behave or decode_pool[0].behave
        if holds:
            decode_pool[0].gate.clear()
        cluster = await serve(prefill_pool, decode_pool, policy="round_robin", **settings)
        asking = asyncio.create_task(cluster.ask(**WITH_USAGE if stream else {}))
        await eventually(lambda: decode_pool[0].seen)
        return cluster, asking

    return start


def phases(cluster):
    return [(phase.name, phase.cut) for phase in cluster.proxy.status.requests[0].phases]


async def no_lease_is_left(cluster):
    await eventually(lambda: not any(engine.live_leases for engine in cluster.prefills))


@pytest.mark.parametrize("stream", [True, False])
async def test_the_decode_leg_begins_early_and_the_client_gets_the_prefills_counts(begin, stream):
    cluster, asking = await begin(stream=stream)
    await next_reports(cluster.decode)  # which it wrote after its answer
    assert not asking.done()
    cluster.prefill.gate.set()
    assert '"cached_tokens":128' in (await asking).text.replace(" ", "")
    assert [ticket["is_early"] for ticket in cluster.decode.tickets] == [True]
    await no_lease_is_left(cluster)
    record = cluster.proxy.status.requests[0]
    _, prefill, decode, *_ = record.phases
    assert prefill.start < decode.start < prefill.start + prefill.secs <= decode.start + decode.secs
    assert record.overlap_secs == pytest.approx(
        prefill.start + prefill.secs - decode.start, abs=1e-5
    )
    assert (await cluster.metrics())("baton_overlap_seconds_count") == 1


async def test_no_decode_leg_goes_while_the_prompt_queues(serve, monkeypatch):
    monkeypatch.setattr("baton_proxy.upstream.control._REPEAT_SECS", 0.05)
    cluster = await serve([EarlyPrefill()], [GatedDecode()])
    cluster.prefill.may_begin.clear()
    asking = asyncio.create_task(cluster.ask())
    control = cluster.prefill.control
    await eventually(lambda: cluster.prefill.seen and control._watchers._outboxes)
    for connection in list(control._listener._threads):  # the watch must outlive its connection
        connection.cut()
    await next_reports(cluster.prefill)
    assert not cluster.decode.seen
    cluster.prefill.may_begin.set()
    await eventually(lambda: cluster.decode.seen)
    cluster.prefill.gate.set()
    assert (await asking).status_code == 200


@pytest.mark.parametrize(
    "case", ["late prefill", "other decode", "one chunk", "switched off", "closed port"]
)
async def test_otherwise_the_legs_run_one_after_the_other(serve, case):
    prefill, decode = EarlyPrefill(case != "late prefill"), GatedDecode()
    if case == "other decode":
        decode.weights = None  # it has another connector, and so no traits
    if case == "one chunk":
        prefill.abilities["chunk_tokens"] = 128
    if case == "closed port":
        prefill.more_metrics = [f'baton_control{{host="127.0.0.1",port="{free_port()}"}} 1']
    cluster = await serve([prefill], [decode], no_overlap=case == "switched off")
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: prefill.seen)
    await next_reports(prefill)
    assert not decode.seen
    prefill.gate.set()
    assert (await asking).status_code == 200
    hint = prefill.seen[0].body["kv_transfer_params"]
    assert ("baton_early_lease_id" in hint) == (case == "closed port")
    assert "is_early" not in decode.tickets[0]
    assert cluster.proxy.status.requests[0].overlap_secs is None
    await no_lease_is_left(cluster)


async def test_a_prefill_engine_that_dies_halfway_costs_a_prefill_elsewhere(begin):
    cluster, asking = await begin(prefills=2, holds=True)
    dead, other = sorted(cluster.prefills, key=lambda engine: not engine.seen)
    dead.kill()
    await eventually(lambda: cluster.decode.left == 1 and len(cluster.decode.seen) == 2)
    other.gate.set()
    cluster.decode.gate.set()
    assert cluster.decode.url in (await asking).text
    assert [each["port"] for each in cluster.decode.tickets] == [
        engine.control.port for engine in (dead, other)
    ]
    assert cluster.known(cluster.decode).is_healthy and not cluster.known(cluster.decode).is_suspect


async def drops(seen, reply):
    reply.die()


async def drops_after_a_preamble(seen, reply):
    await reply.start_stream()
    await reply.chunk(event({"choices": []}))
    await asyncio.sleep(0.05)
    reply.die()


async def streams_an_error(seen, reply):
    await reply.start_stream()
    await reply.chunk(event({"error": {"code": 500}}) + b"data: [DONE]\n\n")
    await reply.chunk(b"")


@pytest.mark.parametrize("fault", [drops, drops_after_a_preamble, streams_an_error])
async def test_a_decode_leg_that_fails_ends_the_prefill_at_once(begin, fault):
    cluster, asking = await begin(decodes=2, behave=fault)
    await eventually(lambda: cluster.prefill.left == 1)
    cluster.prefill.gate.set()
    text = (await asking).text
    assert cluster.decodes[1].url in text and "error" not in text
    await no_lease_is_left(cluster)


async def test_the_decode_engines_refusal_is_the_clients_before_the_prefill_ends(begin):
    error = {
        "error": {"message": "bad stop", "type": "BadRequestError", "param": None, "code": 400}
    }
    cluster, asking = await begin(behave=lambda seen, reply: reply.json(error, 400))
    answer = await asking
    assert (answer.status_code, answer.json()) == (400, error)
    await eventually(lambda: cluster.prefill.left == 1)
    assert phases(cluster) == [("queue", False), ("prefill_leg", True), ("decode_leg", False)]


@pytest.mark.parametrize("news", ["comes", "is lost"])
async def test_a_withdrawn_ticket_frees_decode_until_the_prefill_has_ended(begin, news):
    cluster, asking = await begin(holds=True)
    if news == "is lost":
        cluster.prefill.control._watchers._outboxes.clear()
    cluster.prefill.preempt()
    await eventually(lambda: cluster.decode.left == (news == "comes"))
    cluster.prefill.gate.set()
    await eventually(lambda: (len(cluster.decode.seen), cluster.decode.left) == (2, 1))
    cluster.decode.gate.set()
    assert (await asking).status_code == 200
    hint = cluster.prefill.seen[0].body["kv_transfer_params"]
    assert [ticket["lease_id"] for ticket in cluster.decode.tickets] == [
        hint["baton_early_lease_id"],
        hint["baton_lease_id"],
    ]
    assert phases(cluster)[1:4] == [
        ("decode_leg", True),
        ("prefill_leg", False),
        ("decode_leg", False),
    ]
    assert (await cluster.metrics())("baton_retries_total") == 0
    await no_lease_is_left(cluster)


async def test_a_prefill_whose_lease_was_released_early_still_counts_as_one_that_lends(begin):
    cluster, asking = await begin()
    cluster.prefill.control._leases.release(cluster.decode.tickets[0]["lease_id"])
    cluster.prefill.gate.set()
    assert '"cached_tokens":128' in (await asking).text.replace(" ", "")
    assert (len(cluster.decode.seen), cluster.known(cluster.prefill).lends_from) == (1, 0)
    assert cluster.proxy.status.requests[0].unsplit is None


async def test_a_client_that_leaves_ends_both_legs(begin):
    cluster, asking = await begin(holds=True)
    asking.cancel()
    await eventually(lambda: cluster.prefill.left == cluster.decode.left == 1)
    await cluster.settled()
    assert phases(cluster) == [("queue", False), ("prefill_leg", True), ("decode_leg", True)]


@pytest.mark.virtual_time
async def test_a_decode_engine_is_not_hung_for_waiting_on_a_long_prefill(begin):
    cluster, asking = await begin(holds=True, stall_secs=0.5)
    cluster.decode.core.clear()  # as when the load has its last blocks, and no probe gets a token
    await asyncio.sleep(1)
    assert (cluster.decode.left, cluster.decode.probes_for_tokens) == (0, 0)
    for gate in (cluster.decode.core, cluster.decode.gate, cluster.prefill.gate):
        gate.set()
    assert (await asking).status_code == 200


async def test_each_leg_has_its_own_span_and_the_two_overlap(begin):
    with Collector() as collector:
        cluster, asking = await begin(otlp_traces_endpoint=collector.grpc_address)
        cluster.prefill.gate.set()
        await asking
        await cluster.stop()
    (prefill,), (decode,) = collector.named("prefill_leg"), collector.named("decode_leg")
    assert decode.start_time_unix_nano < prefill.end_time_unix_nano
    for engine, span in ((cluster.prefill, prefill), (cluster.decode, decode)):
        assert span.span_id.hex() in engine.seen[0].headers["traceparent"]
        assert attributes(span)["baton.engine"] == engine.url
    assert attributes(collector.spans[-1])["baton.overlap_secs"] > 0
