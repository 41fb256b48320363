"""Who may call what, and the key that engines are sent."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from baton_connector.wire.address import is_loopback
from baton_proxy.formats import errors
from baton_proxy.settings import DEFAULT_TEAM, Settings, fits_a_header

logger = logging.getLogger(__name__)

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_RELOAD_SECS = 1.0
_COMMENT = re.compile(r"(?:^|\s)#")


class _Ring:
    """The keys of one kind: those given outright, and those that files hold now."""

    def __init__(self, given: Sequence[str], *paths: str) -> None:
        self.paths = [path for path in paths if path]
        self._given = [key.encode() for key in given if key]
        self.problem = ""
        self.keys = self._read()

    def reload(self, check: Callable[["_Ring", list[bytes]], None]) -> None:
        """A file that is missing or half written must not open the door, or lock everyone out."""
        try:
            check(self, keys := self._read())
            self.keys, self.problem = keys, ""
        except ValueError as error:
            if (problem := f"{error}; its earlier keys stay valid") != self.problem:
                logger.warning("%s", problem)
            self.problem = problem

    def _read(self) -> list[bytes]:
        return self._given + [key for path in self.paths for key in read_keys(path)]


class Keys:
    def __init__(self, settings: Settings) -> None:
        """Raises `ValueError` for a key file that cannot be used, or a key of two teams."""
        self._teams = {DEFAULT_TEAM: _Ring(settings.api_key, settings.api_key_file)}
        for team in settings.teams:
            owners = (settings, team) if team.name == DEFAULT_TEAM else (team,)
            given = [key for each in owners for key in each.api_key]
            self._teams[team.name] = _Ring(given, *(each.api_key_file for each in owners))
        self._admin = _Ring([settings.admin_key], settings.admin_key_file)
        self._engine = _Ring([settings.engine_api_key], settings.engine_api_key_file)
        for ring in reversed(self._teams.values()):
            self._check_unshared(ring, ring.keys)
        self._index()

    @property
    def problems(self) -> list[str]:
        return [ring.problem for ring in self._rings() if ring.problem]

    def adopt(self, other: "Keys") -> None:
        """Become those of new settings."""
        vars(self).update(vars(other))

    def for_engines(self) -> str:
        return self._engine.keys[0].decode() if self._engine.keys else ""

    def for_clients(self) -> str:
        return next((ring.keys[0].decode() for ring in self._teams.values() if ring.keys), "")

    def for_admins(self) -> str:
        return self._admin.keys[0].decode() if self._admin.keys else ""

    def check_client(self, authorization: bytes, api_key: bytes = b"") -> str:
        """Return its team. `api_key` is the `X-Api-Key` header, which Anthropic's clients send."""
        if not (teams := self._team_of):
            return DEFAULT_TEAM
        scheme, _, token = authorization.partition(b" ")
        team = teams.get(_digest(token)) if scheme.lower() == b"bearer" else None
        if (team := team or teams.get(_digest(api_key))) is None:
            raise errors.unauthorized()
        return team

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
        while True:
            await asyncio.sleep(_RELOAD_SECS)
            for ring in [ring for ring in self._rings() if ring.paths]:
                earlier = ring.keys
                await asyncio.to_thread(ring.reload, self._check_unshared)
                if ring.keys != earlier:
                    self._index()

    def _rings(self) -> list[_Ring]:
        return [*self._teams.values(), self._admin, self._engine]

    def _index(self) -> None:
        rings = self._teams.items()
        self._team_of = {_digest(key): name for name, ring in rings for key in ring.keys}

    def _check_unshared(self, ring: _Ring, keys: list[bytes]) -> None:
        teams = self._teams
        for name in (name for name, each in teams.items() if each is ring):
            for other, theirs in teams.items():
                if other != name and not set(keys).isdisjoint(theirs.keys):
                    raise ValueError(f"team {name} has a key of team {other}; give each its own")

    def _is_admin(self, headers: Mapping[str, str]) -> bool:
        return _bears(headers.get("authorization", "").encode("latin-1"), self._admin.keys)


def read_keys(path: str) -> list[bytes]:
    """One key a line. No message here may quote the file."""
    try:
        lines = Path(path).expanduser().read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read the key file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"the key file {path} is not UTF-8 text") from None
    keys = []
    for number, whole in enumerate(lines, 1):
        if line := _COMMENT.split(whole)[0].strip():
            if not fits_a_header(line):
                raise ValueError(f"line {number} of the key file {path} is not printable ASCII")
            keys.append(line.encode())
    if not keys:
        raise ValueError(f"the key file {path} holds no key")
    return keys


def _digest(key: bytes) -> bytes:
    """Keys are looked up by this, so that the time taken tells nothing of them."""
    return hashlib.sha256(key.strip()).digest()


def _bears(authorization: bytes, keys: Iterable[bytes]) -> bool:
    scheme, _, token = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and _digest(token) in set(map(_digest, keys))
