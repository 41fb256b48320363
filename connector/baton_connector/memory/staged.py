"""A cache on a device, which only the engine's own thread may touch.

    read:   device --pump--> queue of slots --network thread--> socket
    write:  socket --network thread, check--> queue of slots --pump--> device

A busy engine pumps once a forward pass, so reads run ahead as far as the pool allows. What was
read ahead can be taken back at any time, since the device still has it: that keeps a slow peer
from holding up the others.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from baton_connector.layout.pages import Pages, Selection
from baton_connector.memory.base import Chunks, KVMemory, Reading
from baton_connector.memory.budget import Budget, Speed
from baton_connector.memory.pool import Move, Pool, Run, Slot
from baton_connector.transport.chunks import cut_into_chunks
from baton_connector.wire.failure import Reason, TransferError

logger = logging.getLogger("vllm.baton")

# A read that needs this long for one chunk gets only the next one read ahead.
SLOW_SECS = 0.25

_T = TypeVar("_T")


class Device(Protocol):
    """Copies between a device and the host. Each call blocks until the bytes have arrived."""

    batch_bytes: int  # the most to copy in one call; network threads wait for it meanwhile
    moves_whole_blocks: bool  # however little of one it is given, so stores are saved up

    def fetch(self, moves: Sequence[Move]) -> None: ...

    def store(self, moves: Sequence[Move]) -> None: ...

    def erase(self, runs: Sequence[Run]) -> None: ...


class _Job:
    def __init__(self, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self.plans: deque[Iterator[list[Run]]] = deque()  # of a read: each part's chunks
        self.again: deque[list[Run]] = deque()  # taken back, and so due before `plans`
        self.queue: deque[Slot] = deque()
        self.in_copy = 0  # slots that the engine's thread has
        self.on_wire: Slot | None = None  # the slot that the network thread has
        self.on_wire_since = 0.0
        self.was_slow = False
        self.is_waiting = False  # for the engine's thread
        self.error: TransferError | None = None

    def next_runs(self) -> list[Run] | None:
        if self.again:
            return self.again.popleft()
        while self.plans:
            if runs := next(self.plans[0], None):
                return runs
            self.plans.popleft()
        return None

    def is_slow(self, now: float) -> bool:
        return self.was_slow or (self.on_wire is not None and now - self.on_wire_since > SLOW_SECS)


_Batch = list[tuple[_Job, Slot]]


class _ReadingAhead(Reading):
    def __init__(self, memory: "StagedMemory", job: _Job) -> None:
        self._staged, self._job = memory, job

    def add(self, part: Selection) -> None:
        with self._staged._changed:
            self._job.plans.append(self._staged._plan(part, self._job))

    def chunks(self, part: Selection) -> Chunks:
        return self._staged._hand_out(self._job, self._staged.measure(part))

    def stop(self) -> None:
        with self._staged._changed:
            self._job.error = self._job.error or TransferError(Reason.CUT, "the read was stopped")
            self._staged._changed.notify_all()


class StagedMemory(KVMemory):
    def __init__(self, layers: Iterable[Pages], device: Device, pool_bytes: int) -> None:
        super().__init__(layers)
        self.pool = Pool(pool_bytes)
        self.room_bytes = self.pool.num_bytes
        self._device = device
        self._budget = Budget()
        self._ways = [
            (self._take_stores, device.store, self._stored, Speed()),
            (self._take_fetches, device.fetch, self._fetched, Speed()),
        ]
        self._has_copied = False  # in this step
        self._is_first_call = True  # of this pump
        self._changed = threading.Condition()
        self._reads: list[_Job] = []
        self._writes: list[_Job] = []
        self._closed = False

    # On network threads

    def read(self, selection: Selection, chunk_bytes: int) -> Chunks:
        with self.read_parts(chunk_bytes) as reading:
            chunks = reading.chunks(selection)  # which checks it
            reading.add(selection)
            yield from chunks

    @contextlib.contextmanager
    def read_parts(self, chunk_bytes: int) -> Iterator[Reading]:
        with self._job(self._reads, chunk_bytes) as job:
            yield _ReadingAhead(self, job)

    def write(self, selection: Selection, chunk_bytes: int) -> Chunks:
        return self.write_parts([selection], chunk_bytes)

    def write_parts(self, parts: Iterable[Selection], chunk_bytes: int) -> Chunks:
        with self._job(self._writes, chunk_bytes) as job:
            for runs in (runs for part in parts for runs in self._plan(part, job)):
                with self._changed:
                    job.on_wire = slot = self._wait(job, lambda: self.pool.take(runs))  # noqa: B023
                yield slot.chunk
                with self._changed:
                    job.queue.append(slot)
                    job.on_wire = None
            with self._changed:
                self._wait(job, lambda: not job.queue and not job.in_copy)

    def note_load_ended(self) -> None:
        with self._changed:
            self._budget.note_load_ended()

    def erase_unchecked(self, selection: Selection) -> None:
        """Do nothing, since a chunk goes to the device only after it has passed its check."""

    def _plan(self, part: Selection, job: _Job) -> Iterator[list[Run]]:
        return cut_into_chunks(self._runs(part), job.chunk_bytes)

    def _runs(self, part: Selection) -> Iterator[Run]:
        return (Run(layer, range(start, stop)) for layer, start, stop in self._ranges(part))

    def _hand_out(self, job: _Job, num_bytes: int) -> Chunks:
        while num_bytes:
            with self._changed:
                job.on_wire = slot = self._wait(job, lambda: job.queue).popleft()
                job.on_wire_since = time.monotonic()
            yield slot.chunk
            num_bytes -= slot.num_bytes
            with self._changed:
                job.was_slow = time.monotonic() - job.on_wire_since > SLOW_SECS
                job.on_wire = None
                self.pool.give_back(slot)
                self._changed.notify_all()

    @contextlib.contextmanager
    def _job(self, jobs: list[_Job], chunk_bytes: int) -> Iterator[_Job]:
        if chunk_bytes > self.pool.num_bytes:
            raise TransferError(
                Reason.MALFORMED, f"chunks of {chunk_bytes} bytes do not fit; raise `staging_mb`"
            )
        job = _Job(chunk_bytes)
        with self._changed:
            jobs.append(job)
        try:
            yield job
        finally:
            with self._changed:
                jobs.remove(job)
                self._changed.wait_for(lambda: not job.in_copy)
                for slot in (*job.queue, job.on_wire):
                    if slot is not None:
                        self.pool.give_back(slot)
                self._changed.notify_all()

    def _wait(self, job: _Job, get: Callable[[], _T | None]) -> _T:
        """Wait until `get` succeeds. vLLM steps while a transfer holds blocks, so it ends."""
        while job.error is None and not self._closed:
            if found := get():
                return found
            job.is_waiting = True
            self._changed.wait()
            job.is_waiting = False
        raise job.error or TransferError(Reason.CUT, "the engine is shutting down")

    # On the engine's thread

    def erase(self, selection: Selection) -> None:
        self._device.erase(list(self._runs(selection)))

    def limit_stall(self, secs: float) -> None:
        self._budget.limit_secs = secs

    def pump(self, ends_step: bool) -> None:
        self._is_first_call = True
        while self._reads or self._writes:
            # In turns, so that an engine in both roles starves neither.
            if not any([self._copy(*way) for way in self._ways]):  # noqa: C419
                break
        if ends_step:
            self._has_copied = False
            self._ways.reverse()
            with self._changed:
                self._budget.end_step()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _copy(
        self,
        take: Callable[[int], _Batch],
        call: Callable[[Sequence[Move]], None],
        done: Callable[[_Job, Slot], None],
        speed: Speed,
    ) -> bool:
        # A pump's first call may have to wait for a forward pass, which is no fault of the copy's.
        may_wait = self._is_first_call and not self._device.moves_whole_blocks
        with self._changed:
            chunk_bytes = max((job.chunk_bytes for job in self._reads + self._writes), default=0)
            room = self._budget.room(speed, chunk_bytes, may_wait)
            batch = take(min(room, self._device.batch_bytes))
        if not batch:
            return False
        failure, began = None, time.perf_counter()
        try:
            call([move for _, slot in batch for move in slot.moves])
        except Exception as error:  # raised from a hook, it would end the engine
            logger.exception("a copy between the device and the host failed")
            failure = TransferError(Reason.INTERNAL, f"a device copy failed: {error!r}")
        secs, self._is_first_call = time.perf_counter() - began, False
        with self._changed:
            self._budget.spend(speed, sum(slot.num_bytes for _, slot in batch), secs, may_wait)
            for job, slot in batch:
                job.in_copy -= 1
                job.error = job.error or failure
                done(job, slot)
            self._changed.notify_all()
        return True

    def _take_stores(self, room: int) -> _Batch:
        batch: _Batch = []
        if self._device.moves_whole_blocks and not any(job.is_waiting for job in self._writes):
            return batch
        for job in self._writes:
            while job.queue and job.error is None and self._fits(job, room):
                room -= self._add(batch, job, job.queue.popleft())
        return batch

    def _stored(self, job: _Job, slot: Slot) -> None:
        self.pool.give_back(slot)

    def _take_fetches(self, room: int) -> _Batch:
        batch: _Batch = []
        wanted = {job: self._trim_read_ahead(job, count) for job, count in self._shares().items()}
        while short := [job for job in wanted if wanted[job] > 0 and self._fits(job, room)]:
            job = min(short, key=lambda job: len(job.queue) + job.in_copy)
            runs = job.next_runs()
            if runs and (slot := self.pool.take(runs)):
                room -= self._add(batch, job, slot)
                wanted[job] -= 1
                continue
            if runs:
                job.again.appendleft(runs)
            del wanted[job]
        return batch

    def _fetched(self, job: _Job, slot: Slot) -> None:
        job.queue.append(slot)

    def _shares(self) -> dict[_Job, int]:
        """Return how many chunks each read may have read ahead."""
        now = time.monotonic()
        quick = {job for job in self._reads if not job.is_slow(now)}
        share_bytes = self.pool.num_bytes // max(1, len(quick) + len(self._writes))
        return {
            job: max(1, share_bytes // job.chunk_bytes) if job in quick else 1
            for job in self._reads
            if job.error is None
        }

    def _trim_read_ahead(self, job: _Job, count: int) -> int:
        """Take back what a read has beyond `count` chunks, and return how many it lacks."""
        while len(job.queue) > count:
            slot = job.queue.pop()
            job.again.appendleft(slot.runs)
            self.pool.give_back(slot)
            self._changed.notify_all()
        return count - len(job.queue)

    def _fits(self, job: _Job, room: int) -> bool:
        return job.chunk_bytes <= room or not self._has_copied  # a step copies at least one chunk

    def _add(self, batch: _Batch, job: _Job, slot: Slot) -> int:
        batch.append((job, slot))
        job.in_copy += 1
        self._has_copied = True
        return slot.num_bytes
