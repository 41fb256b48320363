"""No process outlives an engine's front end. `test_engine_life.py` kills a real one."""

import subprocess
import sys
import time

import psutil

from tests.support.waiting import until

# It has one child before it becomes the engine. That then starts one that ignores SIGTERM.
_FRONT_END = """
import os, subprocess, sys
from baton_deploy.launch.guard import guarded
subprocess.Popen(["sleep", "601"])
with guarded():
    os.execvp("sh", ["sh", "-c", "(trap '' TERM; sleep 602 & wait) & wait"])
"""


def lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_front_end_takes_along_all_that_it_started_as_an_engine():
    front = psutil.Popen([sys.executable, "-c", _FRONT_END], stdin=subprocess.DEVNULL)
    family = until(lambda: len(found := front.children(recursive=True)) == 4 and found)
    (earlier,) = until(lambda: [each for each in family if each.cmdline() == ["sleep", "601"]])
    (guard,) = (each for each in family if "python" in each.name())
    try:
        # It has had a look once it waits for its signal.
        until(
            lambda: (
                guard.cpu_times().user
                and guard.cpu_percent(0.3) < 20
                and guard.status() == "sleeping"
            )
        )
        time.sleep(1)
        front.kill()
        front.wait()
        until(lambda: [each for each in family if lives(each)] == [earlier])
    finally:
        for each in filter(lives, family):
            each.kill()
