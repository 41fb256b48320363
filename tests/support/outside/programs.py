"""The programs that `make programs` installs, or that the machine has."""

import os
import shutil
import sys

_FETCHED = ("kubernetes/bin", "nginx/sbin", "tools/bin")
_FOLDERS = (*(f"{sys.prefix}/{folder}" for folder in _FETCHED), os.environ["PATH"], "/usr/sbin")


def program(name):
    path = shutil.which(name, path=os.pathsep.join(_FOLDERS))
    assert path, f"{name} is not installed; run `make programs`"
    return path
