"""The connector under the schedulers, cache planners and step hooks of other vLLM releases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import releases

HERE = Path(__file__).parent
# Before 0.30, a model has one cache group and a failed load is reported by its blocks.
ONE_GROUP = "tight_cache or preempted or fail_policy or logits or urgent_request or but_the_last"


@pytest.mark.full
@pytest.mark.parametrize("release", [releases.NEWEST_SOURCE, *releases.OTHER_SOURCES])
def test_scheduling_on_another_release(release):
    environment = {**os.environ, **releases.variables(release)}
    number = release.partition("==")[2]
    ask = [sys.executable, "-c", "import vllm; print(vllm.__version__)"]
    assert number in subprocess.check_output(ask, env=environment, text=True)
    some = ["-k", ONE_GROUP] if number < "0.30" else [HERE / "test_requirements.py"]
    some += [HERE / "test_overlap.py", HERE / "test_siblings.py"]
    some += [HERE / "test_fetching.py", HERE / "test_drafts.py"] * (number >= "0.30")
    # It makes a drafter drop blocks in the words of 0.30.
    some += ["--deselect", "tests/connector/adapter/test_drafts.py::test_an_answer_is_lent"]
    releases.run_tests(environment, HERE / "test_scheduling.py", *some)
