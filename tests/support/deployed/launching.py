"""Runs `baton engine` in this process, up to where it would become vLLM."""

import json
import os
import sys
from typing import NamedTuple
from unittest import mock

from click.testing import CliRunner

from baton_deploy import cli


class Launch(NamedTuple):
    output: str
    command: list[str] | None = None
    variables: dict[str, str] | None = None

    @property
    def transfer(self):
        return json.loads(self.command[self.command.index("--kv-transfer-config") + 1])

    def value(self, flag):
        """As for vLLM, the last one wins."""
        words = self.command
        return words[len(words) - words[::-1].index(flag)] if flag in words else None


def launch(*arguments, **variables):
    started = []
    with mock.patch.object(os, "execve", lambda _, *rest: started.extend(rest) or sys.exit()):
        arguments = ["engine", "--role", "prefill", *map(str, arguments)]
        result = CliRunner().invoke(cli.main, arguments, env=variables, catch_exceptions=False)
    assert bool(started) == (result.exit_code == 0), result.output
    return Launch(" ".join(result.output.split()), *started)
