"""The Compose files as `docker-compose config` reads them."""

import json
import os
import re
import subprocess

from tests.support.engines import ROOT
from tests.support.outside.programs import program

FOLDER = ROOT / "deploy/compose"
CPU = (FOLDER / "compose.yaml",)
RBLN = (*CPU, FOLDER / "compose.rbln.yaml")
SECRET = {"BATON_KV_SECRET": "a secret for tests"}


def run_config(files, profiles=(), flags=("--format", "json"), **variables):
    """With no variables but these: a developer's own `.env` is left out too."""
    command = [program("docker-compose"), "--env-file", os.devnull]
    command += [f"--file={file}" for file in files] + [f"--profile={name}" for name in profiles]
    command += ["config", *flags]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def config(files=CPU, profiles=(), **variables):
    result = run_config(files, profiles, **SECRET | variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))  # it escapes them, to be read again


def seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)(\D+)", duration))
