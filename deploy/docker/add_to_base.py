"""Installs Baton beside an image's vLLM, and changes no package that is there.

A vendor's torch, vLLM and compiler work only in the versions that it shipped together, and pip
would trade any of them for one from its index. So every version is frozen first. This runs before
Baton's dependencies exist, and may use only the standard library.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec

_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
# LMCache declares CUDA libraries, cloud clients and an older numpy. Beside vLLM, these suffice.
_LMCACHE_NEEDS = ("aiofiles", "nvtx", "sortedcontainers")


def main(source: str, lmcache: str) -> None:
    _check_base()
    frozen = _installed()
    if not _install(frozen, source):
        sys.exit(
            "Baton was not installed. If pip reports a conflict above, the line marked "
            "(constraint) is the base image's version, which Baton cannot use and will not "
            "replace; choose a newer BASE_IMAGE."
        )
    wants_lmcache = lmcache and find_spec("lmcache") is None
    if wants_lmcache and not _install(
        frozen, "--no-deps", "--only-binary=:all:", lmcache, *_LMCACHE_NEEDS
    ):
        sys.exit(
            f"{lmcache} was not installed, for the cause above. To do without offloading, build "
            "with --build-arg LMCACHE="
        )
    now = _installed()
    if changed := frozen - now:
        sys.exit(f"pip replaced {', '.join(sorted(changed))} of the base image.")
    _check_command()
    print("Added Baton, and with it:", ", ".join(sorted(now - frozen)) or "nothing")


def _check_base() -> None:
    for module in ("vllm", "pip"):
        if find_spec(module) is None:
            sys.exit(
                f"The base image's {sys.executable} has no {module}. Choose a BASE_IMAGE whose "
                "python3 has both vLLM and pip."
            )


def _installed() -> set[str]:
    """As `name==version`. `pip freeze` would name the wheel files, which are long gone."""
    lines = subprocess.check_output([*_PIP, "list", "--format=freeze"], text=True).split()
    return {line for line in lines if not re.match("baton[-_]pd==", line)}


def _install(frozen: set[str], *arguments: str) -> bool:
    # A distribution's Python refuses pip so that nothing is replaced, which is seen to here.
    environment = {**os.environ, "PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*sorted(frozen), sep="\n", file=constraints, flush=True)
        command = [*_PIP, "install", "--constraint", constraints.name, *arguments]
        return subprocess.run(command, env=environment).returncode == 0


def _check_command() -> None:
    """`baton` imports the whole proxy, so this also finds a package that is too old in fact."""
    if shutil.which("baton") is None:
        sys.exit(f"The scripts of {sys.executable} are not on the base image's PATH; add them.")
    if subprocess.run(["baton", "--version"]).returncode:
        sys.exit("Baton cannot start with the base image's packages, for the cause above.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="Baton's source folder")
    parser.add_argument("lmcache", help="the requirement for LMCache; empty leaves it out")
    main(**vars(parser.parse_args()))
