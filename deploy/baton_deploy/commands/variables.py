"""The `BATON_*` variables: those that Kubernetes injects are ignored, and typos are pointed out."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping

import click

from baton_connector.wire.signing import SECRET_FILE_VARIABLE, SECRET_VARIABLE

# For each Service whose name begins with baton, a pod gets NAME_PORT=tcp://10.0.0.5:8000 and more.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_[A-Z]+)?)")
# Compose reads these, and a shell that has them may run a command too.
_COMPOSE_VARIABLE = re.compile(
    r"BATON_(\w+_(IMAGE|FLAGS|NPU|GPU)|MODELS_DIR|CONFIG_DIR|CPU_THREADS|GRAFANA_PORT|PUBLISH)"
)
_PREFIX, _MIN_SIMILARITY = "BATON_", 0.75


class Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        return None if value and _is_injected(str(self.envvar), value) else value


def typos(environment: Mapping[str, str], commands: Iterable[click.Command]) -> Iterator[str]:
    """Yield a warning for each variable that is nearly a real one. No value is shown."""
    names = {str(param.envvar) for command in commands for param in command.params}
    names |= {SECRET_VARIABLE, SECRET_FILE_VARIABLE}
    ends = [name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)]
    for name, value in sorted(environment.items()):
        spelt = name.strip().upper().replace("-", "_")
        if name in names or not spelt.startswith(_PREFIX):
            continue
        if _is_injected(name, value) or _COMPOSE_VARIABLE.fullmatch(name):
            continue
        end = spelt.removeprefix(_PREFIX)
        near = difflib.get_close_matches(end, ends, 1, _MIN_SIMILARITY)
        # A word too few or too many, as in BATON_SECRET.
        near = near or sorted((e for e in ends if f"_{end}_" in f"_{e}_"), key=_brevity)
        near = near or sorted((e for e in ends if end.startswith(f"{e}_")), key=_brevity)[::-1]
        if near:
            yield f"the variable {name!r} is unknown, and ignored; did you mean {_PREFIX}{near[0]}?"


def _brevity(name: str) -> tuple[int, str]:
    return len(name), name


def _is_injected(name: str, value: str) -> bool:
    is_link = name.endswith("_PORT") and _SERVICE_LINK.match(value)
    return bool(is_link or _SERVICE_VARIABLE.fullmatch(name))
