"""Who may call what."""

import hmac
from collections.abc import Iterable, Mapping

from baton_connector.wire.address import is_loopback
from baton_proxy.api import errors
from baton_proxy.settings import Settings

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._client_keys = [key.encode() for key in settings.api_key]
        self._admin_keys = [settings.admin_key.encode()] if settings.admin_key else []

    def check_client(self, authorization: bytes) -> None:
        if self._client_keys and not _bears(authorization, self._client_keys):
            raise errors.unauthorized()

    def check_admin(self, peer_host: str, headers: Mapping[str, str]) -> None:
        # A reverse proxy on this machine makes all of its clients look local.
        local = is_loopback(peer_host) and not any(name in headers for name in _FORWARDING_HEADERS)
        authorization = headers.get("authorization", "").encode("latin-1")
        if not local and not _bears(authorization, self._admin_keys):
            raise errors.not_admin()


def _bears(authorization: bytes, keys: Iterable[bytes]) -> bool:
    scheme, _, token = authorization.partition(b" ")
    # A list, so that the time taken does not tell which key matched.
    matches = [hmac.compare_digest(token.strip(), key) for key in keys]
    return scheme.lower() == b"bearer" and any(matches)
