"""Turns the proxy's settings into flags and variables."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from baton_proxy.routing.policy import policy_names
from baton_proxy.settings import SETTINGS, Settings, flag

_F = TypeVar("_F", bound=Callable[..., Any])
_SELECTORS = ("--selector", "--prefill-selector", "--decode-selector")
_WORKER_URLS = "--worker-urls"


class Text(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A string less the space or newline that pasting it, or saving it in a file, leaves."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value).removeprefix("\ufeff").strip()

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split() or [""]


class Word(click.Choice):  # type: ignore[type-arg,unused-ignore]
    """One of a few words, in any case, and trimmed as `Text` is."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words, case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Text().convert(value, param, ctx), param, ctx)


class ServeCommand(click.Command):
    """Takes `--selector a=b c=d` and `--worker-urls A B`, as vllm-router does. click cannot."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        joined: list[str] = []
        name, has_value = "", False
        for word in args:
            if word.startswith("-"):
                name, has_value = word.partition("=")[0], "=" in word
                joined.append(word.replace(name, "--engine", 1) if name == _WORKER_URLS else word)
            elif has_value and name in _SELECTORS:
                joined[-1] += f" {word}"
            elif has_value and name == _WORKER_URLS:
                joined += ["--engine", word]
            else:
                has_value = True
                joined.append(word)
        return super().parse_args(ctx, joined)


def option(name: str, **details: Any) -> Callable[[_F], _F]:
    """A flag, and its variable: `--min-prefill-tokens` is also `BATON_MIN_PREFILL_TOKENS`."""
    variable = f"BATON_{name.upper()}"
    return click.option(flag(name), envvar=variable, show_envvar=True, show_default=True, **details)


def proxy_options(*without: str) -> Callable[[_F], _F]:
    def decorate(command: _F) -> _F:
        for setting in reversed(SETTINGS):
            if setting.name in without:
                continue
            limits = dict(setting.metadata)
            text, default = limits.pop("help"), setting.default
            if setting.name == "policy":
                text += f" One of {', '.join(policy_names())}."
            kind: dict[str, Any]
            if isinstance(default, bool):
                kind = {"is_flag": True}
            elif setting.type in (int, int | None):
                kind = {"type": click.IntRange(**limits)}
            elif setting.type in (float, float | None):
                kind = {"type": click.FloatRange(**limits)}
            else:
                kind = {"type": Text(), "multiple": isinstance(default, tuple)}
            command = option(setting.name, default=default, help=text, **kind)(command)
        return command

    return decorate


def read_settings(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
