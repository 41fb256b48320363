"""Decides how much a step may copy between a device and the host. Times are passed in."""

import math
import sys

_HISTORY_WEIGHT = 0.75  # that earlier measurements keep at each new one
_DECAY = 0.9
# A load's end reaches the scheduler with this step's output or the next one's.
_STEPS_TO_REPORT = 2
_UNREPORTED_SECS = 0.005


class Speed:
    """The measured speed of copies in one direction. Large calls weigh more than small ones."""

    def __init__(self) -> None:
        self._secs = self._num_bytes = 0.0

    @property
    def secs_per_byte(self) -> float:
        """The estimated cost of a byte, or 0 until it has been measured."""
        return self._secs / self._num_bytes if self._num_bytes else 0.0

    def measure(self, num_bytes: int, secs: float) -> None:
        self._secs = self._secs * _HISTORY_WEIGHT + secs
        self._num_bytes = self._num_bytes * _HISTORY_WEIGHT + num_bytes

    def assume_faster(self) -> None:
        """Raise the estimate a little, so that one slow call cannot prevent all later ones."""
        self._secs *= _DECAY


class Budget:
    """The time that one step may spend on copies.

    A call that `may_wait` can include the rest of a forward pass, so its time says little. It is
    kept to one chunk, and is charged what that should have cost.
    """

    def __init__(self) -> None:
        self.limit_secs = math.inf
        self._spent_secs = 0.0
        self._unmeasured: dict[Speed, bool] = {}  # for each speed that this step has used
        self._steps_to_report = 0

    def room(self, speed: Speed, chunk_bytes: int, may_wait: bool) -> int:
        """Return how many bytes the next call may copy."""
        limit_secs = self.limit_secs
        if limit_secs == math.inf:
            if not self._steps_to_report:
                return chunk_bytes if may_wait else sys.maxsize
            limit_secs = _UNREPORTED_SECS
        if (left_secs := limit_secs - self._spent_secs) <= 0:
            return 0
        fits = int(left_secs / speed.secs_per_byte) if speed.secs_per_byte else chunk_bytes
        return min(fits, chunk_bytes) if may_wait else fits

    def spend(self, speed: Speed, num_bytes: int, secs: float, may_wait: bool) -> None:
        if may_wait:
            secs = min(secs, num_bytes * speed.secs_per_byte)
        else:
            speed.measure(num_bytes, secs)
        self._unmeasured[speed] = may_wait and self._unmeasured.get(speed, True)
        self._spent_secs += secs

    def note_load_ended(self) -> None:
        """Limit the next steps' copies, so that other loads do not add to this request's TTFT."""
        self._steps_to_report = _STEPS_TO_REPORT

    def end_step(self) -> None:
        for speed, is_unmeasured in self._unmeasured.items():
            if is_unmeasured:
                speed.assume_faster()
        self._unmeasured.clear()
        self._spent_secs = 0.0
        self._steps_to_report = max(0, self._steps_to_report - 1)
