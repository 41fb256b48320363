"""The programs that `make peers` installs, or that the machine has."""

import os
import shutil
import sys

_FOLDERS = (f"{sys.prefix}/kubernetes/bin", f"{sys.prefix}/tools/bin", os.environ["PATH"])


def program(name):
    path = shutil.which(name, path=os.pathsep.join(_FOLDERS))
    assert path, f"{name} is not installed; run `make peers`"
    return path
