"""Why a decode engine computes a prompt itself instead of loading its KV."""

from enum import Enum


class Reason(str, Enum):
    """The values are metric labels and travel in refusals: add to them, never rename one."""

    MALFORMED = "malformed"
    UNKNOWN_VERSION = "unknown_version"
    BAD_SIGNATURE = "bad_signature"
    OTHER_PROMPT = "other_prompt"
    OTHER_FINGERPRINT = "other_fingerprint"
    NEEDS_LOGITS = "needs_logits"
    UNHASHED_MEDIA = "unhashed_media"
    UNREACHABLE = "unreachable"
    RESTARTED = "restarted"
    LEASE_GONE = "lease_gone"
    CHECKSUM = "checksum"
    CUT = "cut"
    STALLED = "stalled"
    NO_SHARED_MEMORY = "no_shared_memory"
    INTERNAL = "internal"


class TransferError(Exception):
    """A ticket was refused or a transfer failed. `detail` gives the cause and, if any, the fix."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason.value}: {self.detail}"
