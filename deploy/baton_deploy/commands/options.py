"""Turns the proxy's settings into flags and variables."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from baton_deploy.commands.router_flags import ADVICE
from baton_deploy.commands.variables import Option
from baton_proxy.config.file import load
from baton_proxy.routing.policy import policy_names
from baton_proxy.settings import SETTINGS, Group, Settings, flag, limits_of

_F = TypeVar("_F", bound=Callable[..., Any])
_SELECTORS = ("--selector", "--prefill-selector", "--decode-selector")
_WORKER_URLS = "--worker-urls"
_METAVARS = {  # by a setting's last word
    **dict.fromkeys(("engine", "prefill", "decode", "endpoint"), "URL"),
    **dict.fromkeys(("config", "file", "certfile", "keyfile"), "FILE"),
    **dict.fromkeys(("size", "tokens"), "N"),
    **{word: word.upper() for word in ("host", "port", "key", "secs", "ms", "policy", "selector")},
}


class Text(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A string without the space or newline that pasting it, or saving it in a file, leaves."""

    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value).removeprefix("\ufeff").strip()

    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split() or [""]


class File(Text):
    """A path, trimmed as `Text` is, which may begin with `~`."""

    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return Path(os.path.expanduser(super().convert(value, param, ctx)))  # noqa: PTH111


class Word(click.Choice):  # type: ignore[type-arg,unused-ignore]
    """One of a few words, in any case, and trimmed as `Text` is."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words, case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Text().convert(value, param, ctx), param, ctx)


class Grouped(click.Command):
    """A command whose help lists the proxy's settings under headings, after its own flags."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {each.name: each.metadata["group"].value for each in SETTINGS}
        sections: dict[str, list[tuple[str, str]]] = {group.value: [] for group in Group}
        for param in sorted(self.get_params(ctx), key=lambda each: each.name == "help"):
            if record := param.get_help_record(ctx):
                sections[groups.get(param.name or "", Group.COMMON.value)].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


class BeforeVllm(click.Command):
    """A command that passes what follows `--` to vLLM."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            fix = f"If it is vLLM's, put it after --, as in: -- {error.option_name} ..."
            raise click.UsageError(f"{error.format_message()} {fix}", ctx) from None


class UpCommand(Grouped, BeforeVllm):
    pass


class ServeCommand(Grouped):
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
        try:
            return super().parse_args(ctx, joined)
        except click.NoSuchOption as error:
            if (advice := ADVICE.get(name := error.option_name.replace("_", "-"))) is None:
                raise
            raise click.UsageError(f"{name} is a flag of vllm-router's; {advice}.", ctx) from None


def option(name: str, **details: Any) -> Callable[[_F], _F]:
    """Declare a flag and its variable: `--min-prefill-tokens` is `BATON_MIN_PREFILL_TOKENS`."""
    details.setdefault("show_default", details.get("default") != "")
    variable = f"BATON_{name.upper()}"
    return click.option(flag(name), cls=Option, envvar=variable, show_envvar=True, **details)


def proxy_options(*without: str) -> Callable[[_F], _F]:
    def decorate(command: _F) -> _F:
        for setting in reversed(SETTINGS):
            if setting.name in without:
                continue
            limits, text, default = limits_of(setting), setting.metadata["help"], setting.default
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
            if metavar := _METAVARS.get(setting.name.rpartition("_")[2]):
                kind["metavar"] = metavar
            kind["show_default"] = bool(default)
            command = option(setting.name, default=default, help=text, **kind)(command)
        return command

    return decorate


def is_given(name: str) -> bool:
    """Whether a flag or a variable has set this option."""
    source = click.get_current_context().get_parameter_source(name)
    return source in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)


def read_settings(values: dict[str, Any], *without: str) -> Settings:
    """Merge flags, variables and the file, in that priority. The file cannot set `without`."""
    try:
        if path := values.get("config"):
            given = {name: value for name, value in values.items() if is_given(name)}
            return load(path, given | {name: getattr(Settings, name) for name in without})
        return Settings(**values)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
