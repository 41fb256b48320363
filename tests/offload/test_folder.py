"""The folder's size limit and a full disk, and servers that the guards cannot vouch for."""

import contextlib
import os
import shutil
import stat
import subprocess

import pytest

from baton_connector.vllm_adapter.disk import FORMAT_FOLDER
from baton_connector.wire.address import Address
from baton_deploy.commands.offload_server import lmcache_command
from baton_deploy.launch.offload import Offload
from tests.offload.scheduled import computed, fresh
from tests.offload.server import CacheServer, forget_host_memory, kv_files, listens
from tests.support.engines import started
from tests.support.scheduled import BLOCK, ScheduledEngine
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.full

FILE_BYTES = BLOCK * 3 * 64 * 2 + 16


@contextlib.contextmanager
def engine_on(folder, *flags):
    with contextlib.ExitStack() as stack:
        server = started(stack, CacheServer(folder, "--offload-dir", folder, *flags))
        engine = ScheduledEngine("kv_producer", after=[server.entry()])
        yield server, stack.enter_context(contextlib.closing(engine))


def test_a_full_disk_costs_a_recompute_and_leaves_no_file(tmp_path):
    tokens = fresh(BLOCK + 5)
    with engine_on(tmp_path) as (server, engine):
        computed(engine, tokens)
        (file,) = until(lambda: kv_files(tmp_path))
        file.unlink()
        file.with_suffix(".tmp").symlink_to("/dev/full")  # where LMCache writes it first
        until(lambda: forget_host_memory(engine) or computed(engine, tokens) == len(tokens))
        until(lambda: "No space left on device" in server.log.read_text())
        until(lambda: not any(file.parent.iterdir()))
        assert computed(engine, tokens) == 5  # from host memory
        until(lambda: forget_host_memory(engine) or computed(engine, tokens) == len(tokens))
        until(file.exists)  # there is room again


def test_the_limit_also_counts_an_earlier_runs_files_and_spares_all_others(tmp_path):
    with engine_on(tmp_path) as (_, engine):
        computed(engine, fresh(7 * BLOCK))
        old = until(lambda: len(files := kv_files(tmp_path)) == 7 and set(files))
    folder = tmp_path / FORMAT_FOLDER
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {file.stat().st_size for file in old} == {FILE_BYTES}
    for name in ("notes.txt", "half-written.tmp"):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    with engine_on(tmp_path, "--offload-disk-gb", 10 * FILE_BYTES / 2**30) as (_, engine):
        computed(engine, fresh(5 * BLOCK))
        new = until(lambda: len(files := set(kv_files(tmp_path)) - old) == 5 and files)
        until(lambda: len(kv_files(tmp_path)) <= 9)
        assert new < set(kv_files(tmp_path))
        assert [file.name for file in folder.iterdir() if file.suffix != ".data"] == ["notes.txt"]

        shutil.rmtree(folder)  # by hand, under the running server
        computed(engine, fresh(7 * BLOCK))
        first = until(lambda: len(files := kv_files(tmp_path)) == 7 and set(files))
        computed(engine, fresh(7 * BLOCK))
        until(lambda: len(files := set(kv_files(tmp_path))) <= 9 and len(files - first) == 7)


def test_a_server_that_shares_its_memory_is_refused(stack):
    address = Address("127.0.0.1", free_port())
    command = [*lmcache_command(Offload(0.01), address), "--shm-name", f"baton-{address.port}"]
    server = stack.enter_context(subprocess.Popen(command))
    stack.callback(server.terminate)
    until(lambda: listens(address), limit_secs=300)
    with pytest.raises(ValueError, match="without --shm-name"):
        ScheduledEngine("kv_producer", after=[Offload(server=address).child(0).entry])
