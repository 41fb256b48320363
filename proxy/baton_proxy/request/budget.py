"""Keeps retries to a share of the traffic, so that overload does not multiply."""

_SHARE = 0.1
_RESERVE = 20.0


class RetryBudget:
    def __init__(self) -> None:
        self._retries = _RESERVE

    def note_request(self) -> None:
        self._retries = min(_RESERVE, self._retries + _SHARE)

    def spend(self) -> bool:
        if self._retries < 1:
            return False
        self._retries -= 1
        return True
