"""Defines signed addresses, and the fetch hint that names the engines which may hold a prefix.

A signed address is an engine's control address with its signature. The proxy copies it from the
engine's metrics, so it needs no secret, and the fetching engine dials only what the secret vouches
for. A fetch hint travels in `kv_transfer_params`, where other connectors ignore it.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import LeaseId

HINT_KEY = "baton_fetch"
MAX_HOLDERS = 16
MAX_PATIENCE_SECS = 60

_CONTEXT = b"card"


class FetchHint(msgspec.Struct, frozen=True, omit_defaults=True):
    id: LeaseId  # under which the fetching engine's control port reports the result
    cards: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_HOLDERS)]
    # The wait for the holder's answer, and again for the KV. After that the engine prefills.
    patience_ms: Annotated[int, msgspec.Meta(ge=1, le=MAX_PATIENCE_SECS * 1000)]
    is_move: bool = False  # the holder still runs this request
    num_tokens: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0  # roughly, that it should bring


def sign_address(address: Address, signer: Signer) -> str:
    place = f"{address.host}/{address.port}"
    return f"{place}/{signer.sign(_CONTEXT, place.encode()).hex()}"


def verify_address(signed: str, signer: Signer) -> Address:
    """Return an address that is safe to dial, or raise `TransferError`."""
    try:
        host, port, signature = signed.split("/")
        address = Address(host, int(port))
        signer.check(_CONTEXT, f"{host}/{port}".encode(), bytes.fromhex(signature))
    except ValueError:
        raise TransferError(
            Reason.MALFORMED, f"the signed address {signed!r:.80} is unreadable"
        ) from None
    signer.check_may_dial(host, "the fetch hint names")
    return address


def write_hint(
    hint_id: str,
    holders: Sequence[str],
    patience_secs: float,
    is_move: bool = False,
    num_tokens: int = 0,
) -> dict[str, Any]:
    patience_ms = max(1, round(min(patience_secs, MAX_PATIENCE_SECS) * 1000))
    hint = FetchHint(hint_id, tuple(holders[:MAX_HOLDERS]), patience_ms, is_move, num_tokens)
    return {HINT_KEY: msgspec.to_builtins(hint)}


def read_hint(params: object) -> FetchHint | None:
    """Return a request's fetch hint, or None. Raises `TransferError` if it is malformed."""
    if not isinstance(params, dict) or HINT_KEY not in params:
        return None
    try:
        return msgspec.convert(params[HINT_KEY], FetchHint)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TransferError(Reason.MALFORMED, f"{HINT_KEY} is unreadable: {error}") from None
