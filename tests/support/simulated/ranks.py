"""Data-parallel ranks: stand-ins behind one port, and simulated engines that step together."""

import re
from types import SimpleNamespace

from baton_proxy.simulation.cluster import Cluster
from baton_proxy.simulation.engine import Stepped
from tests.support.stand_in import StandIn


def as_rank(page, rank, ranks=1):
    """Label a stand-in's metrics as vLLM labels a rank's. It counts all ranks' blocks in each."""
    page = re.sub(r'engine="0",?', "", page or "")
    page = re.sub(
        r'num_gpu_blocks="(\d+)"', lambda n: f'num_gpu_blocks="{int(n[1]) * ranks}"', page
    )
    page = re.sub(r"(?m)^(vllm:\w+) ", r"\1{} ", page)
    return re.sub(r"(?m)^(vllm:\w+\{)", rf'\1engine="{rank}",', page).replace(",}", "}")


class Ranks(StandIn):
    """vLLM's one-port mode. Without the header, and on /v1/responses, it takes turns."""

    def __init__(self, ranks, first=0):
        super().__init__(ranks[0].model)
        self.ranks, self.first, self.scrapes, self._turns = list(ranks), first, 0, 0

    @property
    def metrics(self):
        self.scrapes += 0.5  # each answer reads it twice
        pages = enumerate((rank.metrics for rank in self.ranks), self.first)
        return "".join(as_rank(page, number, len(self.ranks)) for number, page in pages)

    @metrics.setter
    def metrics(self, _):
        pass

    async def start(self):
        await super().start()
        for number, rank in enumerate(self.ranks):
            rank.url = f"{self.url}@{number}"
        return self

    def kill(self):
        super().kill()
        for rank in self.ranks:
            rank.core.set()
            rank.control.close()

    def rank_for(self, seen):
        number = seen.headers.get("x-data-parallel-rank")
        if number is None or seen.path == "/v1/responses":
            number = self._turns % len(self.ranks)
            self._turns += 1
        return self.ranks[int(number)] if int(number) < len(self.ranks) else None


class Lockstep:
    """Makes cores that take each step together, `size` at a time, as a mixture of experts does.

    A step lasts as long as its slowest rank's. With `halts`, no rank decodes while one prefills.
    """

    def __init__(self, size, halts):
        self._size, self._halts, self._cores = size, halts, []

    def cluster(self, layout, costs, targets):
        return Cluster(layout, costs, targets, self._make_core)

    def _make_core(self, costs, loop):
        if len(self._cores) % self._size == 0:
            self._group = _Group(loop, self._halts)
        self._cores.append(core := _Mate(costs, loop))
        core.group = self._group
        self._group.cores.append(core)
        return core


class _Mate(Stepped):
    def _step(self):
        self.group.wake()

    def plan(self):
        """Return the next step's seconds, prompts and whether it decodes, or None if it is idle."""
        loop, steps = self._loop, [None]
        self._loop = SimpleNamespace(call_later=lambda secs, _, *step: steps.append((secs, *step)))
        super()._step()
        self._loop = loop
        return steps[-1]


class _Group:
    def __init__(self, loop, halts):
        self.cores, self._loop, self._halts, self._is_stepping = [], loop, halts, False

    def wake(self):
        if not self._is_stepping:
            self._is_stepping = True
            self._loop.call_later(0, self._begin)

    def _begin(self):
        steps = {core: step for core in self.cores if (step := core.plan())}
        if not steps:
            self._is_stepping = False
            return
        if self._halts:
            steps = {core: step for core, step in steps.items() if not step[2]} or steps
        self._loop.call_later(max(step[0] for step in steps.values()), self._end, steps)

    def _end(self, steps):
        for core, (_, parts, decodes) in steps.items():
            core._end_step(parts, decodes)
        self._begin()
