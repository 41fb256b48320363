"""What both ends of a transfer are told about how KV is to travel."""

from typing import NamedTuple

from baton_connector.settings import Transport
from baton_connector.wire.signing import Signer


class Options(NamedTuple):
    signer: Signer
    transport: Transport = "auto"
    encryption: bool = True
    connections: int = 1  # that one load may use; it may always have one to each address
    stall_secs: float = 10.0  # a transfer fails after this long without progress

    @property
    def allows_clear(self) -> bool:
        """Whether KV may cross TCP in the clear. Without a secret, it stays on this machine."""
        return not (self.encryption and self.signer.has_secret)
