"""Reads the settings file. Each error names its line, and none quotes a key.

A value is read from its text, by its setting's type, as a flag's is. YAML's own guess would turn
the key `0123` into 83, and Helm's `2e+06` into a string.
"""

import contextlib
import dataclasses
import difflib
import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from baton_proxy.config import variables
from baton_proxy.fleet.discovery.sources import named_engines
from baton_proxy.routing.policy import make_policy
from baton_proxy.server.key_files import mistake_in, read_keys
from baton_proxy.server.keys import Keys
from baton_proxy.settings import (
    DEFAULT_TEAM,
    SETTINGS,
    Settings,
    TeamSettings,
    fits_a_header,
    limits_of,
)
from baton_proxy.upstream.endpoint import plain_url

_SETTINGS = {each.name: each for each in SETTINGS if each.name != "config"}
_OF_A_TEAM = {each.name: each for each in dataclasses.fields(TeamSettings) if each.name != "name"}
_TEAM_NAME = re.compile(r"\w[\w .@/-]{0,62}")
_CHECKS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("engine", "prefill", "decode"), plain_url),
    **dict.fromkeys(("policy", "prefill_policy", "decode_policy"), make_policy),
    **dict.fromkeys(("admin_key_file", "engine_api_key_file"), read_keys),
    "api_key_file": functools.partial(read_keys, may_be_revoked=True),
}
_OF_CLIENT_KEYS = re.compile(
    r"""(?i)(?:^|[#{,])\s*["']?(?:teams|api[-_]key(?:[-_]file)?)["']? *:"""
)
_KEY_LIKE = re.compile(r"\bsk-[^\s:;,'\"]+")  # in case one stands where a name or a path should
_YAMLS_TAGS = "tag:yaml.org,2002:"


class ConfigError(ValueError):
    pass


class KeylessError(ConfigError):
    """The file is valid, except that API keys are missing from it."""


class OpenDoorError(KeylessError):
    pass


def read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"the settings file {path} is not UTF-8 text") from None


def load(path: str, given: Mapping[str, Any], text: str | None = None) -> Settings:
    """Load the file's settings, overridden by the flags and variables in `given`, or raise."""
    reader, text = _Reader(path), read_text(path) if text is None else text
    values = reader.read(text, skipped=given)
    try:
        settings = Settings(**{**values, **given, "config": path}, overrides=frozenset(given))
        keys = Keys(settings)
        named_engines(settings)
    except ValueError as error:
        raise reader.locate(str(error)) from None
    if not keys.guards_clients:
        reader.check_is_meant_to_be_open(text, settings)
    return settings


def key_of(name: str) -> str:
    return name.replace("_", "-")


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path
        # Not resolved: Kubernetes swaps the folder that a link leads to.
        self._folder = Path(path).expanduser().absolute().parent
        self._named: dict[str, yaml.Node] = {}  # by the names that errors use for them
        self._is_empty = True

    def read(self, text: str, skipped: Collection[str]) -> dict[str, Any]:
        try:
            root = yaml.compose(variables.mark(text), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._not_yaml(error) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, text.find(chr(error.character))) + 1
            raise ConfigError(f"{self._path}, line {line}: it has a control character") from None
        except RecursionError:
            raise ConfigError(f"{self._path} is nested too deep") from None
        values: dict[str, Any] = {}
        for name, key, node in self._settings(root, [*_SETTINGS, "teams"], "the file"):
            self._is_empty = False
            if name == "teams":
                values[name] = tuple(self._team(*pair) for pair in self._pairs(node, name))
            elif name not in skipped:
                values[name] = self._value(_SETTINGS[name], node)
                self._named[f"--{key_of(name)}"] = key
        return values

    def check_is_meant_to_be_open(self, text: str, settings: Settings) -> None:
        risk = "so anyone could call the proxy"
        if self._is_empty:
            raise OpenDoorError(f"{self._path} is empty, {risk}; fill it in, or leave --config out")
        for number, line in enumerate(text.splitlines(), 1):
            # The default team can have settings without a key.
            if _OF_CLIENT_KEYS.search(line.partition("#")[2] if settings.teams else line):
                raise OpenDoorError(
                    f"{self._path}, line {number}: no team or client key is left, {risk}; give "
                    "one, or delete such lines to run without keys"
                )

    def locate(self, message: str) -> ConfigError:
        """Return `message` as an error at the line of the first setting that it names."""
        found = {
            match.start(): node
            for name, node in self._named.items()
            if (match := re.search(rf"{re.escape(name)}(?![\w-])", message))
        }
        return self._error(found[min(found)], message) if found else ConfigError(message)

    def _team(self, key: yaml.ScalarNode, node: yaml.Node) -> TeamSettings:
        if not _TEAM_NAME.fullmatch(name := key.value.strip()):
            raise self._error(key, "a team's name is up to 63 letters, digits, spaces and ._@/-")
        self._named[f"team {name}"] = key
        settings = self._settings(node, _OF_A_TEAM, f"team {name}")
        team = TeamSettings(name, **{n: self._value(_OF_A_TEAM[n], v) for n, _, v in settings})
        if not (team.api_key or team.api_key_file or name == DEFAULT_TEAM):
            raise self._error(key, f"team {name} has no key; give it an api-key-file", KeylessError)
        return team

    def _settings(
        self, node: yaml.Node | None, names: Collection[str], owner: str
    ) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
        for key, value in self._pairs(node, owner):
            if (name := _name(key)) not in names:
                raise self._error(key, _unknown(name, names, owner))
            yield name, key, value

    def _pairs(self, node: yaml.Node | None, owner: str) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
        if node is None or node.tag.endswith(":null"):
            return []
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{owner} must be lines of `name: value`")
        seen: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a name must be plain text")
            if (first := seen.setdefault(_name(key), key)) is not key:
                line = first.start_mark.line + 1
                raise self._error(key, f"{_shown(_name(key))} is given on line {line} too")
        # `<<: *anchor`, on a copy, since another team may use this node too.
        merged = yaml.MappingNode(node.tag, list(node.value))
        try:
            yaml.SafeLoader("").flatten_mapping(merged)
        except yaml.MarkedYAMLError as error:
            raise self._not_yaml(error) from None
        return list({_name(key): (key, value) for key, value in merged.value}.values())

    def _value(self, setting: dataclasses.Field[Any], node: yaml.Node) -> Any:
        if not isinstance(setting.default, tuple):
            return self._scalar(setting, node)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        values = tuple(self._scalar(setting, item) for item in items)
        if setting.name != "models":
            return values
        if not (names := [n.strip() for text in values for n in text.split(",") if n.strip()]):
            raise self._error(node, "models is empty; name some, or leave it out to allow all")
        return tuple(names)

    def _scalar(self, setting: dataclasses.Field[Any], node: yaml.Node) -> Any:
        name = key_of(setting.name)
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"{name} takes plain values, and no list or mapping here")
        if not (text := node.value.strip()) or node.tag.endswith(":null"):
            cause = f"{name} has no value; give one, or leave the line out"
            raise self._error(node, cause, KeylessError if "api-key" in name else ConfigError)
        if not node.tag.startswith(_YAMLS_TAGS):
            raise self._error(node, f"{name} has a tag; only the spelling ${{NAME}} is filled in")
        is_key, filled = setting.name.endswith("_key"), text
        try:
            filled = variables.fill_in(text, is_key)
            if is_key and not node.style and (mistake := mistake_in(text)):
                raise ValueError(f"it looks like {mistake}; put it in quotes if it is one key")
            value = _convert(setting, filled)
            if setting.name.endswith("file"):
                value = str(self._folder / Path(value).expanduser())
            if check := _CHECKS.get(setting.name):
                check(value)
        except (ValueError, RuntimeError) as error:  # RuntimeError is for a path like `~nobody`
            cause = str(error).replace(filled, variables.unmark(text))
            raise self._error(node, f"{name}: {cause}") from None
        return value

    def _not_yaml(self, error: yaml.MarkedYAMLError) -> ConfigError:
        # YAML's own message shows the line, which may hold a key, and some causes quote from it.
        cause = re.sub(r" '[^'<]{5,}'", "", error.problem or "")
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if error.context_mark and (began := error.context_mark.line + 1) != line:
            cause += f", {error.context} that begins on line {began}"
        return ConfigError(f"{self._path}, line {line}: it is not YAML: {cause}")

    def _error(
        self, node: yaml.Node, cause: str, kind: type[ConfigError] = ConfigError
    ) -> ConfigError:
        return kind(f"{self._path}, line {node.start_mark.line + 1}: {_KEY_LIKE.sub('…', cause)}")


def _unknown(name: str, names: Collection[str], owner: str) -> str:
    if (first := re.split(r"[\s:=]", name)[0]) in names:
        return f"{key_of(first)} must be followed by a colon and a space"
    near = difflib.get_close_matches(name, names, 1)
    fix = f"did you mean {key_of(near[0])}?" if near else "see docs/teams.md"
    if name in _OF_A_TEAM or name in _SETTINGS:
        fix = f"it belongs {'under a team' if name in _OF_A_TEAM else 'at the top'}"
    return f"{_shown(name)} is no setting of {owner}; {fix}"


def _shown(name: str) -> str:
    """Quote a name for an error, but only if it is nearly a setting's: others may hold a key."""
    known = [*_SETTINGS, *_OF_A_TEAM, "teams"]
    near = difflib.get_close_matches(name, known, 1, cutoff=0.75)
    is_safe = near and name.replace("_", "").isalpha() and len(name) <= len(near[0]) + 2
    return repr(key_of(name)) if is_safe else "this name"


def _name(key: yaml.Node) -> str:
    name = str(key.value).strip().lower().removeprefix("--").replace("-", "_")
    return "engine" if name == "worker_urls" else name


def _convert(setting: dataclasses.Field[Any], text: str) -> Any:
    if setting.type is bool:
        spellings = {**yaml.SafeLoader.bool_values, "1": True, "0": False}
        if (value := spellings.get(text.lower())) is None:
            raise ValueError(f"{text!r} is neither true nor false")
        return value
    if (is_whole := setting.type in (int, int | None)) or setting.type in (float, float | None):
        return _number(text, is_whole, **limits_of(setting))
    if setting.name.endswith("_key") and not fits_a_header(text):
        raise ValueError("a key must be printable ASCII, to fit in a header")
    return text


def _number(text: str, is_whole: bool, **limits: float) -> float:
    least, most = limits.get("min", -math.inf), limits.get("max", math.inf)
    with contextlib.suppress(ArithmeticError):
        number = Decimal(text)
        if math.isfinite(number) and not (is_whole and number != int(number)):
            if least <= (value := int(number) if is_whole else float(number)) <= most:
                return value
            raise ValueError(f"{text} is {f'under {least}' if value < least else f'over {most}'}")
    raise ValueError(f"{text!r} is not a {'whole ' * is_whole}number")
