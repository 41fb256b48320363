"""Runs `baton up` as a person would, and watches what it prints and what it starts."""

import contextlib
import os
import re
import subprocess

import httpx
import psutil

from tests.support.waiting import free_port, until


class Up:
    def __init__(self, baton, folder, *arguments, **variables):
        self.port = free_port()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=120)
        self._output = folder / "up.out"
        self._started = set()
        # Too long for a socket, as in build sandboxes, whatever the number of this run of pytest.
        (temporary := folder / ("long" * 25)).mkdir(exist_ok=True)
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*baton, "up", "--port", str(self.port), *arguments],
                cwd=folder,
                env={**os.environ, "TMPDIR": str(temporary), **variables},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, pattern):
        def printed():
            is_running = self._note_processes()
            found = re.search(pattern, self.output)
            assert found or is_running, self.output
            return found

        return until(printed, limit_secs=800)

    def engine(self, kv_role):
        """The front-end process of the engine with this role, once it has become vLLM."""
        children = psutil.Process(self.process.pid).children()
        return next((c for c in children if kv_role in " ".join(c.cmdline())), None)

    def wait_for_exit(self):
        until(lambda: not self._note_processes(), limit_secs=800)
        assert self._started
        return self.process.returncode

    def survivors(self):
        alive = []
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def close(self):
        self._note_processes()
        self.process.kill()
        self.process.wait()
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.http.close()

    def _note_processes(self):
        if self.process.poll() is not None:
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            self._started.update(psutil.Process(self.process.pid).children(recursive=True))
        return True
