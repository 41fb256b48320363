"""Who may call what, and the key that engines are sent."""

import asyncio
import hmac
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from baton_connector.wire.address import is_loopback
from baton_proxy.formats import errors
from baton_proxy.settings import Settings, fits_a_header

logger = logging.getLogger(__name__)

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_RELOAD_SECS = 1.0


class _Ring:
    """The keys of one kind: those given outright, and those that a file holds now."""

    def __init__(self, given: Sequence[str], path: str) -> None:
        self.path = path
        self._given = [key.encode() for key in given if key]
        self._problem = ""
        self.keys = self._given + (_read_keys(path) if path else [])

    def reload(self) -> None:
        """A file that is missing or half written must not open the door, or lock everyone out."""
        try:
            self.keys, self._problem = self._given + _read_keys(self.path), ""
        except ValueError as error:
            if str(error) != self._problem:
                logger.warning("%s; its earlier keys stay valid", error)
            self._problem = str(error)


class Keys:
    def __init__(self, settings: Settings) -> None:
        """Raises `ValueError` for a key file that cannot be used."""
        self._client = _Ring(settings.api_key, settings.api_key_file)
        self._admin = _Ring([settings.admin_key], settings.admin_key_file)
        self._engine = _Ring([settings.engine_api_key], settings.engine_api_key_file)

    def for_engines(self) -> str:
        return self._engine.keys[0].decode() if self._engine.keys else ""

    def for_clients(self) -> str:
        return self._client.keys[0].decode() if self._client.keys else ""

    def for_admins(self) -> str:
        return self._admin.keys[0].decode() if self._admin.keys else ""

    def check_client(self, authorization: bytes, api_key: bytes = b"") -> None:
        """`api_key` is the `X-Api-Key` header, which Anthropic's clients send."""
        keys = self._client.keys
        if keys and not (_bears(authorization, keys) or _is_among(api_key, keys)):
            raise errors.unauthorized()

    def check_admin(self, peer_host: str, headers: Mapping[str, str]) -> None:
        # A reverse proxy on this machine makes all of its clients look local.
        local = is_loopback(peer_host) and not any(name in headers for name in _FORWARDING_HEADERS)
        if not local and not self._is_admin(headers):
            raise errors.not_admin()

    def check_admin_key(self, headers: Mapping[str, str]) -> None:
        """For a change to the fleet. Any web page can make a browser post to loopback."""
        if not self._is_admin(headers):
            message = (
                "Changing the engines needs the proxy's --admin-key as a bearer token, also on "
                "loopback, since it decides where prompts and the engine key go."
            )
            if not self._admin.keys:
                message += " This proxy was started without one."
            raise errors.ApiError(401, errors.error_body(401, message))

    async def follow_files(self) -> None:
        rings = [ring for ring in (self._client, self._admin, self._engine) if ring.path]
        while rings:
            await asyncio.sleep(_RELOAD_SECS)
            for ring in rings:
                await asyncio.to_thread(ring.reload)

    def _is_admin(self, headers: Mapping[str, str]) -> bool:
        return _bears(headers.get("authorization", "").encode("latin-1"), self._admin.keys)


def _read_keys(path: str) -> list[bytes]:
    """One key a line. No message here may quote the file."""
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read the key file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"the key file {path} is not UTF-8 text") from None
    keys = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            if not fits_a_header(line):
                raise ValueError(f"line {number} of the key file {path} is not printable ASCII")
            keys.append(line.encode())
    if not keys:
        raise ValueError(f"the key file {path} holds no key")
    return keys


def _bears(authorization: bytes, keys: Iterable[bytes]) -> bool:
    scheme, _, token = authorization.partition(b" ")
    return _is_among(token, keys) and scheme.lower() == b"bearer"


def _is_among(token: bytes, keys: Iterable[bytes]) -> bool:
    # A list, so that the time taken does not tell which key matched.
    matches = [hmac.compare_digest(token.strip(), key) for key in keys]
    return any(matches)
