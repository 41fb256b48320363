"""Checks the keys of clients and admins, and holds the key that is sent to engines."""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from urllib.parse import urlsplit

from baton_connector.wire.address import is_loopback
from baton_proxy.formats import errors
from baton_proxy.server.key_files import NoKeyError, read_keys, read_what_can_be
from baton_proxy.settings import DEFAULT_TEAM, Settings

logger = logging.getLogger(__name__)

GRACE_SECS = 5.0  # for a file that lacks its keys only while it is written anew

_FORWARDING_HEADERS = (
    *("forwarded", "via", "x-real-ip"),
    *("x-forwarded-for", "x-forwarded-host", "x-forwarded-proto"),
)
_RELOAD_SECS = 1.0


class _Ring:
    """The keys of one kind: those given outright, and those that files hold now."""

    def __init__(self, given: Sequence[str], *paths: str, may_be_revoked: bool = False) -> None:
        self._given = [key for key in given if key]
        self.files = {path: read_keys(path, may_be_revoked) for path in paths if path}
        self.problem = ""
        self.withheld: Collection[str] = ()  # keys, and paths
        self._had_lines_at = dict.fromkeys(self.files, time.monotonic())

    @property
    def is_named(self) -> bool:
        """Whether the settings ask for keys, even if none is left."""
        return bool(self._given or self.files)

    @property
    def keys(self) -> list[bytes]:
        given = [key.encode() for key in self._given if key not in self.withheld]
        files = (keys for path, keys in self.files.items() if path not in self.withheld)
        return given + [key for keys in files for key in keys]

    def reload(self, check: Callable[["_Ring", list[bytes]], None]) -> None:
        """Read the files again. A removed key stops working, and a faulty file adds none."""
        problem = "; ".join(filter(None, [self._reload(path, check) for path in self.files]))
        if problem and problem != self.problem:
            logger.warning("%s", problem)
        self.problem = problem

    def _reload(self, path: str, check: Callable[["_Ring", list[bytes]], None]) -> str:
        try:
            keys, fault = read_what_can_be(path)
        except ValueError as error:
            is_due = time.monotonic() - self._had_lines_at[path] > GRACE_SECS
            if not isinstance(error, NoKeyError):
                return f"{error}; its earlier keys stay valid"
            if not is_due:
                return f"{error}; its earlier keys stay valid for {GRACE_SECS:g} s"
            self.files[path] = []
            return f"{error}, so its earlier keys are revoked"
        self._had_lines_at[path] = time.monotonic()
        try:
            check(self, keys)
        except ValueError as error:
            fault = fault or error
        if fault is not None:
            self.files[path] = [key for key in self.files[path] if key in keys]
            return f"{fault}; only those of its earlier keys that it still holds stay valid"
        self.files[path] = keys
        return "" if keys else f"the key file {path} holds no key, so its earlier keys are revoked"


class Keys:
    def __init__(self, settings: Settings) -> None:
        """Load all keys. Raises `ValueError` for an unusable key file, or a key of two teams."""
        self._teams: dict[str, _Ring] = {}
        for name, team in ({DEFAULT_TEAM: None} | {t.name: t for t in settings.teams}).items():
            owners = [e for e in (settings if name == DEFAULT_TEAM else None, team) if e]
            given = [key for each in owners for key in each.api_key]
            paths = (each.api_key_file for each in owners)
            self._teams[name] = _Ring(given, *paths, may_be_revoked=True)
        self._admin = _Ring([settings.admin_key], settings.admin_key_file)
        self._engine = _Ring([settings.engine_api_key], settings.engine_api_key_file)
        for ring in reversed(self._teams.values()):
            self._check_unshared(ring, ring.keys)
        self.guards_clients = any(ring.is_named for ring in self._teams.values())
        # Each team has a cache of its own, unless it names a shared one.
        caches = {each.name: each.cache.lower() or each.name.lower() for each in settings.teams}
        self._caches = {DEFAULT_TEAM: DEFAULT_TEAM, **caches} if caches else {}
        self._has_admin_port = bool(settings.admin_port)
        self._local_key, self._engine_key = secrets.token_hex(32).encode(), ""
        self._index()
        if self.guards_clients and not self._team_of:
            path = next(path for ring in self._teams.values() for path in ring.files)
            raise ValueError(f"the key file {path} holds no key")

    @property
    def problems(self) -> list[str]:
        return [ring.problem for ring in self._rings() if ring.problem]

    def adopt(self, other: "Keys") -> None:
        """Take over the keys of new settings, in place."""
        vars(self).update(vars(other), _local_key=self._local_key)

    def withhold(self, keys_and_paths: Collection[str]) -> None:
        """Disable the keys and key files that an otherwise refused settings file has dropped."""
        for ring in (*self._teams.values(), self._admin):
            ring.withheld = keys_and_paths
        self._index()

    def for_engines(self) -> str:
        return self._engine_key

    def for_clients(self) -> str:
        return next((ring.keys[0].decode() for ring in self._teams.values() if ring.keys), "")

    def for_admins(self) -> str:
        return self._admin.keys[0].decode() if self._admin.keys else ""

    def for_peers(self) -> list[bytes]:
        return self._admin.keys

    def pseudonym(self, client: tuple[bytes, str]) -> int:
        """Return a number for a client's key and address, which peers agree on and may be told."""
        data = client[0] + b" " + client[1].encode()
        return int.from_bytes(hashlib.blake2b(data, digest_size=7, key=self._seal).digest(), "big")

    def for_own_user(self) -> bytes:
        """Return the key that lets the proxy's own user see admin routes, if nothing else does."""
        return b"" if self._admin.is_named or self._has_admin_port else self._local_key

    def cache_secret(self, team: str) -> bytes | None:
        """Return the secret of a team's cache salt, equal on all replicas. None without teams."""
        return self._cache_secrets.get(team)

    def check_client(self, authorization: bytes, api_key: bytes = b"") -> str:
        """Return the client's team, or raise a 401. `api_key` is Anthropic's `X-Api-Key` header."""
        if not self.guards_clients:
            return DEFAULT_TEAM
        scheme, _, token = authorization.partition(b" ")
        team = self._team_of.get(_digest(token)) if scheme.lower() == b"bearer" else None
        if (team := team or self._team_of.get(_digest(api_key))) is None:
            raise errors.unauthorized()
        return team

    def check_admin(
        self, peer_host: str, headers: Mapping[str, str], is_on_both_ports: bool = False
    ) -> None:
        """Require an admin key. Loopback is exempt, unless a reverse proxy may bring clients."""
        is_beside_clients = self.guards_clients and (is_on_both_ports or not self._has_admin_port)
        if not is_beside_clients and _is_local(peer_host, headers):
            return
        if not _bears(headers, filter(None, [*self._admin.keys, self.for_own_user()])):
            raise errors.not_admin(is_beside_clients, self._admin.is_named)

    def check_admin_key(self, headers: Mapping[str, str]) -> None:
        """Require the admin key even on loopback, to which any web page can make a browser post."""
        if not _bears(headers, self._admin.keys):
            message = (
                "Changing the engines needs the proxy's --admin-key as a bearer token, also on "
                "loopback, since it decides where prompts and the engine key go."
            )
            if not self._admin.is_named:
                message += " This proxy was started without one."
            raise errors.ApiError(401, errors.error_body(401, message))

    async def follow_files(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_SECS)
            for ring in [ring for ring in self._rings() if ring.files]:
                earlier = ring.keys
                await asyncio.to_thread(ring.reload, self._check_unshared)
                if ring.keys != earlier:
                    self._index()

    def _rings(self) -> list[_Ring]:
        return [*self._teams.values(), self._admin, self._engine]

    def _index(self) -> None:
        keys = {name: ring.keys for name, ring in self._teams.items()}
        self._team_of = {_digest(key): name for name, own in keys.items() for key in own}
        # Engines check theirs, and would refuse every request without one.
        self._engine_key = next((key.decode() for key in self._engine.keys), self._engine_key)
        self._seal = hmac.digest([*self._admin.keys, self._local_key][0], b"clients", "sha256")
        seeds: dict[str, bytes] = {}
        for name, cache in sorted(self._caches.items()):
            if keys[name]:
                seeds.setdefault(cache, [*self._admin.keys, *keys[name]][0])
        self._cache_secrets = {
            name: hmac.digest(seeds[cache], f"cache {cache}".encode(), "sha256")
            for name, cache in self._caches.items()
            if cache in seeds
        }

    def _check_unshared(self, ring: _Ring, keys: list[bytes]) -> None:
        teams = self._teams
        for name in (name for name, each in teams.items() if each is ring):
            for other, theirs in teams.items():
                if other != name and not set(keys).isdisjoint(theirs.keys):
                    raise ValueError(f"team {name} has a key of team {other}; give each its own")


def _is_local(peer_host: str, headers: Mapping[str, str]) -> bool:
    """Whether a request is from this machine. `Host` is checked too, against DNS rebinding."""
    if is_loopback(peer_host) and not any(name in headers for name in _FORWARDING_HEADERS):
        with contextlib.suppress(ValueError):
            host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
            return is_loopback(host.removesuffix(".")) or host in ("0.0.0.0", "::")
    return False


def _digest(key: bytes) -> bytes:
    """Hash a key for look-up, so that the time taken reveals nothing about the keys."""
    return hashlib.sha256(key.strip()).digest()


def _bears(headers: Mapping[str, str], keys: Iterable[bytes]) -> bool:
    scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return scheme.lower() == b"bearer" and _digest(token) in set(map(_digest, keys))
