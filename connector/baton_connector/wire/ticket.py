"""The ticket, and the request for one. Both travel as `kv_transfer_params`.

Everything of Baton's sits under one key, so a ticket merges with those of other connectors. The
signature covers every field, unknown ones too, so a release can add fields within a version. There
are no floats, because routers that re-encode JSON do not all keep their spelling.
"""

import os
import re
from typing import Annotated, Any

import msgspec

from baton_connector.wire.address import Address, Host, Port
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.signing import Signer

TICKET_VERSION = 2  # it follows the wire's, so that another release's ticket is refused at once

_KEY = "baton"
_LEASE_ID_KEY = "baton_lease_id"
_EARLY_LEASE_ID_KEY = "baton_early_lease_id"
_WEIGHTS_KEY = "baton_weights"
_CONTEXT = b"ticket"
_LEASE_ID_PATTERN = r"\A[0-9a-f]{32}\Z"

LeaseId = Annotated[str, msgspec.Meta(pattern=_LEASE_ID_PATTERN)]
_Short = Annotated[str, msgspec.Meta(max_length=256)]


class Ticket(msgspec.Struct, frozen=True):
    engine_id: _Short  # new at every start of the prefill engine
    host: Host
    port: Port
    lease_id: LeaseId
    lease_ms: Annotated[int, msgspec.Meta(ge=100, le=86_400_000)]
    digest: _Short
    fingerprint: Annotated[dict[_Short, _Short], msgspec.Meta(max_length=32)]
    weights_digest: _Short = ""  # if it is known. It lets a hub model match a copy in a folder
    adapter_digest: _Short = ""  # if the prompt has an adapter
    is_early: bool = False  # it was written while its prefill was still running
    # If set, the ticket is for a cached prefix of so many tokens, and not for the whole prompt.
    num_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    cached_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # that an early ticket's prefill found

    @property
    def address(self) -> Address:
        """The prefill engine's control socket."""
        return Address(self.host, self.port)


def new_lease_id() -> str:
    return os.urandom(16).hex()


def ask_for_ticket(lease_id: str, early_lease_id: str | None = None) -> dict[str, Any]:
    """Build the `kv_transfer_params` of a prefill leg.

    The answer's ticket is under `early_lease_id` if such a lease began and was not withdrawn.
    """
    early = {_EARLY_LEASE_ID_KEY: early_lease_id} if early_lease_id else {}
    return {"do_remote_decode": True, _LEASE_ID_KEY: lease_id, **early}


def requested_lease_id(params: object) -> str | None:
    """Return a prefill leg's lease id, made up if it names none, or None for other requests."""
    if not isinstance(params, dict) or not params.get("do_remote_decode"):
        return None
    return _as_lease_id(params.get(_LEASE_ID_KEY)) or new_lease_id()


def requested_early_lease_id(params: object) -> str | None:
    """Return the id of the lease that is to begin with a leg's prefill, if it asks for one."""
    if not isinstance(params, dict) or not params.get("do_remote_decode"):
        return None
    return _as_lease_id(params.get(_EARLY_LEASE_ID_KEY))


def expect_weights(weights: str, adapter_digest: str) -> dict[str, Any]:
    """Build `kv_transfer_params` that make an engine with other weights abort the request."""
    return {_WEIGHTS_KEY: [weights, adapter_digest]}


def expected_weights(params: object) -> object:
    return params.get(_WEIGHTS_KEY) if isinstance(params, dict) else None


def write_ticket(ticket: Ticket, signer: Signer) -> dict[str, Any]:
    fields = {"version": TICKET_VERSION, **msgspec.to_builtins(ticket)}
    for name in ("is_early", "num_tokens", "cached_tokens"):
        if not fields[name]:
            del fields[name]
    signature = signer.sign(_CONTEXT, _canonical(fields)).hex()
    # vLLM tells the connector of a request that its HTTP handler rejects only if this flag is set.
    return {"do_remote_prefill": True, _KEY: {**fields, "signature": signature}}


def carries_ticket(params: object) -> bool:
    """Whether a request claims to bring KV from another engine, however badly it says so."""
    if isinstance(params, dict):
        return _KEY in params or bool(params.get("do_remote_prefill"))
    return params is not None


def read_ticket(params: object, signer: Signer) -> Ticket:
    """Return a ticket whose address is safe to dial, or raise `TransferError`."""
    ticket, fields = _parse(params)
    try:
        signature = bytes.fromhex(fields.pop("signature", ""))
        signed = _canonical(fields)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise TransferError(Reason.MALFORMED, f"the ticket is unreadable: {error}") from None
    signer.check(_CONTEXT, signed, signature)
    signer.check_may_dial(ticket.host, "the ticket names")
    return ticket


def control_address(params: object) -> Address | None:
    """Return the address in a ticket, unverified, or None if the ticket is not Baton's."""
    try:
        return unverified_ticket(params).address
    except TransferError:
        return None


def unverified_ticket(params: object) -> Ticket:
    """Parse a ticket that came straight from its engine, for a caller that has no secret."""
    return _parse(params)[0]


class LeaseOf(msgspec.Struct, frozen=True):
    """The part of a ticket that a proxy needs, such as where its lease is released."""

    host: Host
    port: Port
    lease_id: LeaseId
    cached_tokens: int = 0


class _Params(msgspec.Struct):
    ticket: LeaseOf = msgspec.field(name=_KEY)


_decode_params = msgspec.json.Decoder(_Params).decode


def lease_of(params_json: bytes | msgspec.Raw) -> LeaseOf | None:
    """Read just that, from JSON that came straight from its engine. None if it is not Baton's."""
    try:
        return _decode_params(params_json).ticket
    except (msgspec.DecodeError, UnicodeError):
        return None


def _as_lease_id(named: object) -> str | None:
    return named if isinstance(named, str) and re.match(_LEASE_ID_PATTERN, named) else None


def _parse(params: object) -> tuple[Ticket, dict[str, Any]]:
    fields = params.get(_KEY) if isinstance(params, dict) else None
    if not isinstance(fields, dict):
        raise TransferError(
            Reason.MALFORMED,
            "kv_transfer_params holds no Baton ticket; run BatonConnector on both pools",
        )
    if fields.get("version") != TICKET_VERSION:
        raise TransferError(
            Reason.UNKNOWN_VERSION,
            f"the ticket has version {fields.get('version')!r:.20} and this engine reads "
            f"{TICKET_VERSION}; upgrade Baton on the older engine",
        )
    try:
        return msgspec.convert(fields, Ticket), dict(fields)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TransferError(Reason.MALFORMED, f"the ticket is unreadable: {error}") from None


def _canonical(fields: dict[str, Any]) -> bytes:
    return msgspec.json.encode(fields, order="sorted")
