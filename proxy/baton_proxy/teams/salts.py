"""Gives each team a cache of its own, through the names that engines cache things under."""

import hmac
import re
from typing import NamedTuple

from msgspec import Raw

from baton_proxy.formats import errors, loose_json, media, shape
from baton_proxy.formats.body import Body
from baton_proxy.loop.pacing import Steps

SALT_KEY = "cache_salt"

_SALT_BYTES = 16
_BODYS_SIZE = re.compile(
    rb"((?:'missing', 'loc': 'body\.\w+'|'loc': 'body'), [^{}]{0,400}?'<dict of )(\d{1,4})"
)
_VLLMS_LIMIT = re.compile(r"[^@/\\\0]{0,128}")


class Salt(NamedTuple):
    text: str
    is_added: bool  # or else it stands in the place of the client's own

    def hidden_in(self, error: bytes) -> bytes:
        """Remove the salt from a vLLM error, which quotes the refused body or counts its fields."""
        if self.is_added:
            error = error.replace(f", '{SALT_KEY}': '{self.text}'".encode(), b"")
            error = _BODYS_SIZE.sub(lambda n: b"%b%d" % (n[1], int(n[2]) - 1), error)
        return error.replace(self.text.encode(), b"")


def team_salt(body: Body, secret: bytes) -> Salt:
    """Derive a salt from the team's secret and the client's salt, so it is no other team's."""
    own = body.value(SALT_KEY)
    if own is not None and not (own and isinstance(own, str | Raw)):
        message = f"Parameter '{SALT_KEY}' must be a non-empty string if provided."
        raise errors.invalid(message, SALT_KEY)
    text = _name(secret, "salt", bytes(own) if isinstance(own, Raw) else own)
    return Salt(text, SALT_KEY not in body.fields)


def with_salt(body: Body, salt: Salt) -> Body:
    """Put the salt in a body. It is made invalid if the client's was, so that vLLM objects."""
    own = body.value(SALT_KEY) or ""
    is_valid = isinstance(own, str) and _VLLMS_LIMIT.fullmatch(own)
    return body.changed({SALT_KEY: salt.text if is_valid else f"{salt.text}/"})


def with_own_media(body: Body, secret: bytes) -> Steps[Body]:
    """Make the body's media ids the team's own, as vLLM caches media by id, whatever the salt."""
    changes = {}
    for key, value in (yield from media.fields_naming(body, b'"uuid')).items():
        for part in media.parts_in(value):
            if part.get("uuid") is not None:
                part["uuid"], changes[key] = _name(secret, "medium", part["uuid"]), value
    if "features" in body.fields:  # of a prompt that was rendered elsewhere
        raw = bytes(body.fields["features"])
        if (yield from shape.count_values(raw, is_body=False)) > shape.FEW_VALUES:
            raise errors.too_many(shape.FEW_VALUES, "values in `features`")
        match features := loose_json.decode(raw):
            case {"mm_hashes": dict(by_kind)}:
                for hashes in (each for each in by_kind.values() if isinstance(each, list)):
                    hashes[:] = [_name(secret, "medium", each) for each in hashes]
                changes["features"] = features
    return body.changed(changes) if changes else body


def _name(secret: bytes, use: str, own: object) -> str:
    data = own if isinstance(own, bytes) else loose_json.encode(own)
    return hmac.digest(secret, use.encode() + data, "sha256")[:_SALT_BYTES].hex()
