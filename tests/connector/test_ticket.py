import copy
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import CONTROL, Release, seal
from baton_connector.wire.signing import NO_SECRET, Signer
from baton_connector.wire.ticket import (
    Ticket,
    ask_for_ticket,
    carries_ticket,
    control_address,
    lease_of,
    read_ticket,
    requested_lease_id,
    write_ticket,
)
from baton_connector.wire.traits import Traits

SIGNER = Signer("secret")
LEASE_ID = "0123456789abcdef" * 2
TICKET = Ticket("engine", "127.0.0.1", 5600, LEASE_ID, 30_000, "digest", {"dtype": "float32"})

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def refusal(params, signer=SIGNER):
    with pytest.raises(TransferError) as caught:
        read_ticket(params, signer)
    return caught.value.reason


def test_a_ticket_survives_a_router_that_reorders_its_json():
    params = write_ticket(TICKET, SIGNER)
    assert params["do_remote_prefill"] is True
    assert read_ticket(json.loads(json.dumps(params, sort_keys=True, indent=2)), SIGNER) == TICKET


def test_a_proxys_messages_are_the_same_for_every_wire_version():
    """One proxy serves old and new engines during an upgrade."""
    frame = b"\x01" + bytes(32) + b"\x82\xa4type\xa7Release\xa8lease_id\xd9\x20" + LEASE_ID.encode()
    assert CONTROL.unsigned(frame) == Release(LEASE_ID)
    assert seal(Release(LEASE_ID)) == frame
    old = {"version": 1, "host": "::1", "port": 5600, "lease_id": LEASE_ID}
    assert lease_of(json.dumps({"baton": old}).encode()).lease_id == LEASE_ID


@pytest.mark.parametrize(
    "change",
    [
        {"engine_id": "other"},
        {"host": "127.0.0.2"},
        {"port": 1},
        {"lease_id": "f" * 32},
        {"lease_ms": 100},
        {"digest": "other"},
        {"fingerprint": {}},
        {"added_later": 1},
        {"signature": ""},
    ],
)
def test_any_change_to_a_ticket_breaks_its_signature(change):
    params = write_ticket(TICKET, SIGNER)
    params["baton"].update(change)
    assert refusal(params) is Reason.BAD_SIGNATURE


@pytest.mark.parametrize(
    ("writer", "reader"), [(NO_SECRET, SIGNER), (SIGNER, NO_SECRET), (Signer("other"), SIGNER)]
)
def test_engines_must_share_one_secret(writer, reader):
    assert refusal(write_ticket(TICKET, writer), reader) is Reason.BAD_SIGNATURE


@pytest.mark.parametrize("saved", ["secret\n", "secret\r\n", " secret ", "\ufeffsecret\r\n"])
def test_a_secret_is_the_same_however_it_was_saved(saved):
    assert read_ticket(write_ticket(TICKET, Signer(saved)), SIGNER) == TICKET


def test_without_a_secret_only_loopback_is_dialled():
    assert read_ticket(write_ticket(TICKET, NO_SECRET), NO_SECRET) == TICKET
    elsewhere = msgspec.structs.replace(TICKET, host="prefill.invalid")
    assert refusal(write_ticket(elsewhere, NO_SECRET), NO_SECRET) is Reason.BAD_SIGNATURE
    assert read_ticket(write_ticket(elsewhere, SIGNER), SIGNER) == elsewhere


@pytest.mark.parametrize("version", [1, 3])
def test_another_version_is_refused_by_name(version):
    assert refusal({"baton": {"version": version, "shape": "new"}}) is Reason.UNKNOWN_VERSION


def test_another_connectors_ticket_is_refused_and_has_no_address():
    nixl = {"do_remote_prefill": True, "remote_host": "localhost", "remote_port": 5600}
    assert carries_ticket(nixl)
    assert refusal(nixl) is Reason.MALFORMED
    assert control_address(nixl) is None
    assert control_address(write_ticket(TICKET, SIGNER)) == Address("127.0.0.1", 5600)


@given(st.sampled_from([*Ticket.__struct_fields__, "version", "signature", "new"]), json_values)
def test_no_value_in_any_field_raises_anything_but_a_refusal(field, value):
    params = write_ticket(TICKET, SIGNER)
    original = copy.deepcopy(params)
    params["baton"][field] = value
    if json.dumps(params) != json.dumps(original):
        refusal(params)
    refusal(value)


@given(st.binary(max_size=80))
def test_no_frame_raises_anything_but_a_refusal(data):
    for frame in (data, b"\x01" + bytes(32) + data):
        with pytest.raises(TransferError):
            CONTROL.unsigned(frame)


def test_a_prefill_leg_names_its_lease_or_gets_a_new_one():
    assert requested_lease_id(ask_for_ticket(LEASE_ID)) == LEASE_ID
    plain = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}
    assert not carries_ticket(plain)
    assert len({requested_lease_id(plain), requested_lease_id(plain)}) == 2
    assert len(requested_lease_id(ask_for_ticket("guessable"))) == 32
    for params in (None, "text", [1], {}, {"do_remote_decode": False}):
        assert requested_lease_id(params) is None


def test_ranks_of_different_step_groups_pair_and_have_the_same_model():
    one, other = (Traits({"weights": "w"}, step_group=name) for name in ("a", "b"))
    assert one.mismatch(other) is None and one.has_same_model(other)
