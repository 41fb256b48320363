"""As `--worker-extension-cls`, for ranks that step together and stage their KV as on a device."""

from baton_connector.memory.staged import StagedMemory
from tests.support.real import gathering, staging

_limits = set()
_limit_stall = StagedMemory.limit_stall


def _note_then_limit(memory, secs):
    _limits.add(secs)
    _limit_stall(memory, secs)


StagedMemory.limit_stall = _note_then_limit


class Extension(gathering.Gathering, staging.Saboteur):
    def stall_limits(self):
        return {"limits": sorted(map(str, _limits))}
