"""Faults of a real engine that `baton check` must name, for vLLM's own plug-in flags."""

import gc
import os
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.v1.core.sched.scheduler import Scheduler

from baton_connector.transfer.sender import Sender
from baton_connector.wire.client import LeaseClient
from tests.support.real import saboteur

FAULTS_VARIABLE = "TEST_FAULTS_FOLDER"


class NoConnectorScheduler(Scheduler):
    """Drops the connector without a word, as the scheduler of vllm-rbln's default path does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.connector = None

    def schedule(self, *args, **kwargs):
        output = super().schedule(*args, **kwargs)
        output.kv_connector_metadata = KVConnectorMetadata()  # the CPU's model runner wants some
        return output


class CarelessScheduler(Scheduler):
    """Forgets leases or blocks while a file of that name exists."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        LeaseClient.release = _unless("keep_leases", LeaseClient.release)
        self.kv_cache_manager.free = _unless("keep_blocks", self.kv_cache_manager.free)


def _unless(fault, function):
    file = Path(os.environ[FAULTS_VARIABLE], fault)
    return lambda *args: None if file.exists() else function(*args)


class Saboteur(saboteur.Saboteur):
    def close_the_kv_port(self):
        """For good. The control port stays open, as behind a firewall that allows only that."""
        for thing in gc.get_objects():
            if type(thing) is Sender:
                for listener in thing._listeners:
                    listener.close()
