"""What somebody on the path between two engines can see, and what their changes come to."""

import contextlib
import socket
import threading

import msgspec
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_connector.memory.staged import StagedMemory
from baton_connector.transfer import channel
from baton_connector.transfer.calls import borrow
from baton_connector.transport import cipher
from baton_connector.transport.chunks import CHUNK_BYTES
from baton_connector.transport.session import MAX_FRAME_BYTES
from baton_connector.wire import signing
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import FROM_ENGINE, Describe, Lent, Release, Wanted
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import new_lease_id
from tests.connector.test_staging import Device
from tests.support.caches import Cache, Prefill, lease_client, load, receiving, start
from tests.support.waiting import until
from tests.support.wires import Relay, Wire, sessions

SIGNER = Signer("secret")
BLOCKS = range(1, 8)  # three chunks and a bit
PAIRS = list(zip(BLOCKS, BLOCKS, strict=True))
RECORD_BYTES = CHUNK_BYTES + 16


def shows_kv(seen, source):
    return source.data[source.at(0, 1, 0)][:32] in seen


@pytest.mark.parametrize(
    ("sends", "receives", "is_clear"),
    [(True, True, False), (True, False, False), (False, True, False), (False, False, True)],
)
def test_kv_is_encrypted_unless_both_engines_say_otherwise(closing, sends, receives, is_clear):
    source, cache = Cache(1), Cache(2)
    prefill = closing(Prefill([source], SIGNER, encryption=sends))
    wire, expected = closing(Wire(prefill)), cache.after_load([source], PAIRS)
    ticket = prefill.lease(BLOCKS)
    receiver = closing(receiving(cache.memory, 0, SIGNER, encryption=receives))
    assert load(receiver, ticket, BLOCKS).error is None
    assert cache.data == expected
    assert shows_kv(wire.seen, source) == is_clear
    for word in ("layer.0", "digest", ticket.lease_id, prefill.ranks[0].rank_id):
        assert word.encode() not in wire.seen


def test_a_prefill_engine_keeps_to_its_own_setting(closing, monkeypatch):
    def insist(session, hello, options):
        return channel.Channel(session, None, in_clear=True)

    monkeypatch.setattr(channel, "_choose_way", insist)
    prefill = closing(Prefill([source := Cache(1)], SIGNER))
    wire, receiver = closing(Wire(prefill)), closing(receiving(Cache(2).memory, 0, SIGNER))
    assert "only encrypted" in load(receiver, prefill.lease([1, 2, 3])).error.detail
    assert not shows_kv(wire.seen, source)


def test_the_control_port_shows_no_prompt_ticket_or_lease(closing):
    prefill, asked = closing(Prefill([Cache(1)], SIGNER)), []
    prefill.control.lend = lambda wanted: asked.append(wanted) or Lent(b"the ticket")
    ticket = prefill.lease([1, 2, 3])
    relay, leases = closing(Relay(ticket.address)), closing(lease_client(SIGNER))
    wanted = Wanted(new_lease_id(), b"a prompt" * 100_000, "a salt", None, (), 1, 30_000)
    assert borrow(relay.address, wanted, SIGNER) == Lent(b"the ticket") and asked == [wanted]
    ticket = msgspec.structs.replace(ticket, port=relay.address.port)
    leases.keep(ticket.address, ticket.lease_id, 600)
    assert load(closing(receiving(Cache(2).memory, 0, SIGNER)), ticket).error is None
    leases.release(ticket.address, ticket.lease_id)
    assert until(lambda: prefill.step()[0]) == {"request"}
    assert len(relay.calls) == 3
    for word in ("a prompt", "a salt", "the ticket", "layer.0", ticket.lease_id):
        assert word.encode() not in relay.seen


def test_no_byte_that_is_changed_on_the_way_goes_unnoticed_or_bares_any_kv(closing):
    """Every byte of a small load in turn, both ways. One engine would allow clear text."""
    shape = {"head_bytes": 32, "heads": 1}
    source, cache = Cache(1, **shape), Cache(2, **shape)
    prefill = closing(Prefill([source], SIGNER, encryption=False))
    wire, flipped = closing(Wire(prefill)), [None, 0]

    def flip(data, start, is_answer):
        if is_answer == flipped[0] and 0 <= flipped[1] - start < len(data):
            data[flipped[1] - start] ^= 1
        return data

    wire.edit, ticket = flip, prefill.lease([1])
    with contextlib.closing(receiving(cache.memory, 0, SIGNER)) as receiver:
        assert load(receiver, ticket, [1]).error is None
        places = [(False, at) for at in range(len(wire.calls[0]))]
        places += [(True, at) for at in range(len(wire.answers[0]))]
        wire.cut()
        for flipped[:] in places:
            start(receiver, ticket, [1])
            receiver.linger(30)
            assert receiver.take_finished()["request"].error, flipped
            assert cache.data[cache.at(0, 1, 0)] in (bytes(32), source.data[source.at(0, 1, 0)])
    assert len(places) > 500 and not shows_kv(wire.seen, source)


def recorded(closing, prefill):
    """Load once. Return the wire, and where in its answers the first chunk begins."""
    wire, receiver = closing(Wire(prefill)), receiving(Cache(2).memory, 0, SIGNER)
    with contextlib.closing(receiver):
        num_bytes = load(receiver, prefill.lease(BLOCKS), BLOCKS).num_bytes
    return wire, len(wire.answers[0]) - num_bytes - 4 * 16


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize(
    "rearrange",
    [
        lambda new, old: [new[0], new[2], new[1]],
        lambda new, old: [new[0], new[0], new[2]],
        lambda new, old: [new[0], new[2], new[2]],
        lambda new, old: [new[0], old[1], new[2]],
        lambda new, old: [new[0], new[1][:-17], new[2]],
        lambda new, old: [new[0], bytes(RECORD_BYTES), new[2]],
    ],
    ids=["swapped", "repeated", "left out", "from an earlier load", "shortened", "forged"],
)
def test_a_chunk_out_of_place_fails_the_load_and_stays_out_of_the_cache(
    closing, rearrange, is_staged
):
    prefill, cache = closing(Prefill([source := Cache(1)], SIGNER)), Cache(2)
    (wire, first), held = recorded(closing, prefill), bytearray()

    def records(stream):
        return [stream[first + n * RECORD_BYTES :][:RECORD_BYTES] for n in range(3)]

    def edit(data, start, is_answer):
        if not is_answer or start + len(data) <= first or start >= first + 3 * RECORD_BYTES:
            return data
        held.extend(data)
        if (end := start + len(data)) < first + 3 * RECORD_BYTES:
            return b""
        stream = wire.answers[1]
        changed = rearrange(records(stream), records(wire.answers[0]))
        return stream[end - len(held) : first] + b"".join(changed)

    wire.edit, memory, before = edit, cache.memory, bytes(cache.data)
    if is_staged:
        memory = StagedMemory(memory.pages.values(), Device(cache.data), 8 << 20)
    receiver = closing(receiving(memory, 0, SIGNER))
    start(receiver, prefill.lease(BLOCKS), BLOCKS)
    error = until(lambda: memory.pump(True) or receiver.take_finished())["request"].error
    assert error.reason is Reason.CHECKSUM and "chunk 1" in error.detail
    for at in range(0, len(before), 8000):  # each is as it was, erased or right
        assert cache.data[at : at + 8] in (before[at : at + 8], bytes(8), source.data[at : at + 8])


def test_a_recorded_read_gets_no_kv_when_it_is_sent_again(closing):
    prefill = closing(Prefill([Cache(1)], SIGNER))
    address, (wire, _) = prefill.ranks[0].addresses[0], recorded(closing, prefill)
    answer = b""
    with socket.create_connection(address, 30) as sock, contextlib.suppress(ConnectionResetError):
        sock.sendall(wire.calls[0])
        while data := sock.recv(4096):
            answer += data
    assert 0 < len(answer) < 1000


def test_recorded_answers_are_not_taken_for_new_ones(closing):
    prefill, cache = closing(Prefill([Cache(1)], SIGNER)), Cache(2)
    (wire, _), before = recorded(closing, prefill), bytes(cache.data)
    wire.edit = lambda data, at, is_answer: wire.answers[0][at:][: len(data)] if is_answer else data
    outcome = load(closing(receiving(cache.memory, 0, SIGNER)), prefill.lease(BLOCKS), BLOCKS)
    assert outcome.error.reason is Reason.BAD_SIGNATURE and cache.data == before


@pytest.mark.parametrize("trick", ["sent back", "sent twice", "to the other port"])
def test_a_frame_is_good_only_once_and_only_where_it_was_sent(trick):
    dialler, listener = sessions(SIGNER, ports=("kv", "control" if "port" in trick else "kv"))
    dialler.send(Describe())
    frame, reader = bytes(listener.connection.unread), listener
    if trick == "sent back":
        reader = dialler
        dialler.connection.unread += frame
    elif trick == "sent twice":
        assert listener.receive(FROM_ENGINE) == Describe()
        listener.connection.unread += frame
    with pytest.raises(TransferError, match="bad_signature"):
        reader.receive(FROM_ENGINE)


def test_a_chunk_is_bound_to_its_read():
    dialler, listener = sessions(SIGNER)
    listener.send_chunks([[memoryview(b"KV")]], b"one read")
    with pytest.raises(TransferError, match="checksum"):
        dialler.receive_chunks([[memoryview(bytearray(2))]], b"another read")


@pytest.fixture
def secret_files(tmp_path, monkeypatch):
    monkeypatch.setattr(signing, "_REREAD_SECS", 0)
    files = [tmp_path / "prefill", tmp_path / "decode"]
    for file in files:
        file.write_text("old")
    return files


def test_secrets_rotate_under_an_open_connection_and_no_nonce_repeats(
    closing, secret_files, monkeypatch
):
    used, real, lock = [], cipher.Cipher.encryptor, threading.Lock()

    def note(self):
        with lock:
            used.append((bytes(self.algorithm.key), self.mode.initialization_vector))
        return real(self)

    monkeypatch.setattr(cipher.Cipher, "encryptor", note)
    monkeypatch.setattr(cipher, "_EPOCH_RECORDS", 7)
    prefill = closing(Prefill([Cache(1)], Signer(file=secret_files[0])))
    wire = closing(Wire(prefill))
    receiver = closing(receiving(Cache(2).memory, 0, Signer(file=secret_files[1])))
    for step in ("old\nnew", "new\nold", "old\nnew", "new\nold", "new"):
        for file in secret_files:
            file.write_text(step)
            assert load(receiver, prefill.lease([1, 2, 3])).error is None
    assert len(wire.calls) == 1
    assert len(set(used)) == len(used) > 60
    assert max(sum(key == each for each, _ in used) for key, _ in used) <= 7


@pytest.mark.parametrize("side", [0, 1])
def test_a_secret_that_is_withdrawn_stops_working_on_open_connections(closing, secret_files, side):
    prefill = closing(Prefill([Cache(1)], Signer(file=secret_files[0])))
    receiver = closing(receiving(Cache(2).memory, 0, Signer(file=secret_files[1])))
    assert load(receiver, prefill.lease([1, 2, 3])).error is None
    secret_files[side].write_text("new")
    secret_files[1 - side].write_text("old\nnew")
    error = load(receiver, prefill.lease([1, 2, 3])).error
    assert error.reason is Reason.BAD_SIGNATURE and "BATON_KV_SECRET" in error.detail


def test_the_manuals_description_is_enough_to_read_a_load(closing):
    prefill = closing(Prefill([source := Cache(1)], SIGNER))
    wire, _ = recorded(closing, prefill)
    calls, answers = bytes(wire.calls[0]), bytes(wire.answers[0])
    assert calls[:6] == answers[:6] == b"BATON\2"

    def opened(stream, sender):
        key = HKDF(SHA256(), 32, calls[:38] + answers[:38], b"kv %b 0" % sender).derive(b"secret")
        left, numbers = [stream[38:]], iter(range(99))

        def record(length, bound):
            sealed, left[0] = left[0][: length + 16], left[0][length + 16 :]
            return AESGCM(key).decrypt(next(numbers).to_bytes(12, "big"), sealed, bound)

        def frame():
            length = int.from_bytes(record(4, b"length"), "big")
            return msgspec.msgpack.decode(record(length, b"message"))

        return frame, record

    read, (frame, record) = opened(calls, b"dialler")[0](), opened(answers, b"listener")
    assert [read["type"], frame()["type"], frame()["type"]] == ["Read", "Hello", "Accept"]
    assert record(CHUNK_BYTES, read["nonce"] + bytes(8))[:40_000] == source.data[source.at(0, 1, 0)]


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [(b"BATON\3", Reason.UNKNOWN_VERSION), (b"\0\0\0\x60\1\0", Reason.MALFORMED)],
)
def test_another_versions_greeting_is_refused_at_once(closing, greeting, reason):
    prefill = closing(Prefill([Cache(1)], SIGNER))
    closing(Wire(prefill)).edit = lambda data, start, is_answer: greeting if is_answer else b""
    receiver = closing(receiving(Cache(2).memory, 0, SIGNER, stall_secs=600))
    assert load(receiver, prefill.lease([1, 2, 3])).error.reason is reason


@pytest.mark.parametrize("length", [0, MAX_FRAME_BYTES + 1])
def test_not_even_an_engine_may_send_a_frame_of_any_length(length):
    dialler, listener = sessions(SIGNER)
    header, plain = memoryview(bytearray(20)), memoryview(length.to_bytes(4, "big"))
    dialler._outgoing.seal(b"secret", [plain], header, b"length")
    dialler.connection.send([header])
    with pytest.raises(TransferError, match="the limit is"):
        listener.receive(FROM_ENGINE)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 300), st.integers(0, 300), st.binary(max_size=60))
def test_a_spliced_stream_gives_only_what_was_sent_and_in_order(at, num_cut, inserted):
    dialler, listener = sessions(SIGNER)
    sent, received = [Release(f"{number:032}") for number in range(3)], []
    for message in sent:
        dialler.send(message)
    listener.connection.unread[at : at + num_cut] = inserted
    with pytest.raises(TransferError):
        while True:
            received.append(listener.receive(FROM_ENGINE))
    assert received == sent[: len(received)]


def test_a_release_reaches_an_engine_whose_connection_had_broken(closing):
    prefill, leases = closing(Prefill([Cache(1)], SIGNER)), closing(lease_client(SIGNER))
    tickets = [prefill.lease([1], name) for name in "ab"]
    relay = closing(Relay(tickets[0].address))
    for name, ticket in zip("ab", tickets, strict=True):
        leases.release(relay.address, ticket.lease_id)
        assert until(lambda: prefill.step()[0]) == {name}
        relay.cut()
    assert len(relay.calls) == 2


def test_a_silent_engine_holds_up_no_others_release(closing, monkeypatch):
    monkeypatch.setattr("baton_connector.transfer.calls._LEASE_SECS", 600)
    prefill, leases = closing(Prefill([Cache(1)], SIGNER)), closing(lease_client(SIGNER))
    silent, ticket = closing(socket.create_server(("127.0.0.1", 0))), prefill.lease([1])
    leases.release(ticket.address._replace(port=silent.getsockname()[1]), new_lease_id())
    leases.release(ticket.address, ticket.lease_id)
    assert until(lambda: prefill.step()[0]) == {"request"}
