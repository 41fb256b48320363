"""A real LMCache server, as `baton offload-server` runs it."""

import contextlib
import socket
import subprocess

import psutil

from baton_connector.vllm_adapter.disk import FORMAT_FOLDER
from baton_connector.wire.address import Address
from baton_deploy.launch.offload import Offload
from tests.support.engines import BATON
from tests.support.waiting import free_port, until

GUARDED = "baton_connector.vllm_adapter.offload"
STOCK = "lmcache.integration.vllm.lmcache_mp_connector"


class CacheServer:
    def __init__(self, logs, *flags):
        self.address = Address("127.0.0.1", free_port())
        self.log = logs / f"lmcache-{self.address.port}.log"
        command = [*BATON, "offload-server", "--port", str(self.address.port)]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "--offload-gb", "0.25", *map(str, flags)], stdout=log, stderr=log
            )

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            return listens(self.address)

        until(is_ready, limit_secs=300)
        return self

    def entry(self, module=GUARDED, **settings):
        """For `MultiConnector`, as `baton engine` writes it."""
        entry = Offload(server=self.address).child(0).entry
        entry["kv_connector_extra_config"] |= {f"lmcache.mp.{k}": v for k, v in settings.items()}
        return {**entry, "kv_connector_module_path": module}

    def lmcache(self):
        return lmcache_under(self.process.pid)

    def close(self):
        self.process.terminate()
        self.process.wait()


def listens(address):
    with contextlib.suppress(OSError), socket.create_connection(address):
        return True


def forget_host_memory(engine):
    """The server's, through a `ScheduledEngine`."""
    assert engine.scheduler.connector.reset_cache()


def lmcache_under(pid):
    """LMCache's own process, among the descendants of one that a test has started."""
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "lmcache.v1.multiprocess.server" in child.cmdline():
                return child
    return None


def kv_files(folder):
    return sorted((folder / FORMAT_FOLDER).glob("*.data"))
