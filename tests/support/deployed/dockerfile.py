"""Follows a Dockerfile without Docker: its real steps, with a folder in place of the image."""

import fnmatch
import os
import re
import shutil
import subprocess
from pathlib import PurePosixPath

from tests.support.engines import ROOT

_OWN_PATHS = re.compile(r"(?<![\w/.])/(?=src\b|opt/baton\b)")  # all that the steps write to
_METADATA = ("USER", "EXPOSE", "ENTRYPOINT", "CMD")


def is_in_context(name):
    """By `.dockerignore`: the last pattern that matches the file, or a folder above it, decides."""
    path, is_in = PurePosixPath(name), True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line and not line.startswith("#"):
            pattern = line.removeprefix("!")
            if any(fnmatch.fnmatchcase(str(each), pattern) for each in (path, *path.parents)):
                is_in = line.startswith("!")
    return is_in


def context():
    listed = ["git", "ls-files", "-coz", "--exclude-standard"]
    names = subprocess.check_output(listed, cwd=ROOT, text=True).split("\0")
    return [name for name in names if (ROOT / name).is_file() and is_in_context(name)]


class Dockerfile:
    def __init__(self, path):
        lines = path.read_text().replace("\\\n", " ").splitlines()
        self.steps = [line.split(None, 1) for line in lines if line and not line.startswith("#")]

    def last(self, instruction):
        return [rest for name, rest in self.steps if name == instruction][-1]

    def build(self, root, base, **arguments):
        """The Python environment `base` is every stage's base image, and `root` holds the rest.

        Returns the image's variables, or raises `CalledProcessError` with the step's output.
        """
        stage, in_force = None, {}
        for instruction, rest in self.steps:
            rest = _OWN_PATHS.sub(f"{root}/", rest)
            if instruction == "FROM":
                if stage:
                    root.rename(root.with_name(stage))
                root.mkdir()
                stage, in_force = rest.partition(" AS ")[2], {}
                variables = {**os.environ, "PATH": f"{base}/bin:{os.defpath}"}
            elif instruction == "ARG":
                name, _, default = rest.partition("=")
                in_force[name] = arguments.get(name, default.strip('"'))
            elif instruction == "ENV":
                pairs = rest.replace("$PATH", variables["PATH"]).split()
                variables |= dict(pair.split("=") for pair in pairs)
            elif instruction == "COPY":
                _copy(root, *rest.split())
            elif instruction == "RUN":
                output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
                environment = variables | in_force
                subprocess.run(rest, shell=True, cwd=root, env=environment, check=True, **output)
            else:
                assert instruction in _METADATA, f"{instruction} would go untested"
        return variables


def _copy(root, *words):
    if words[0].startswith("--from="):
        stage, source, target = words
        earlier = root.with_name(stage.removeprefix("--from="))
        shutil.copytree(earlier / os.path.relpath(source, root), target, symlinks=True)
        return
    source, target = words
    assert source == "."
    for name in context():
        (file := root / target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, file)
