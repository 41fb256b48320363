from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from baton_connector.ledger.holds import Holds
from baton_connector.ledger.leases import Close, Leases, Open
from baton_connector.ledger.loads import Cancel, Loads, Outcome, Start
from baton_connector.ledger.recent import RecentIds
from baton_connector.wire.failure import Reason, TransferError


def lease(lease_id):
    return Open(lease_id, f"request-{lease_id}", "digest", ((1, 2),))


def test_a_lease_expires_unless_it_is_renewed():
    leases = Leases(lease_secs=10)
    leases.open(lease("a"), now=0)
    leases.open(lease("b"), now=1)
    leases.renew("a", now=5)
    assert leases.take_orders(now=10.9) == [lease("a"), lease("b")]
    assert leases.take_orders(now=11) == [Close("b", expired=True)]
    leases.renew("b", now=12)
    assert leases.take_orders(now=15) == [Close("a", expired=True)]
    assert len(leases) == 0


def test_a_release_that_comes_early_is_remembered():
    leases = Leases(lease_secs=10)
    leases.release("a")
    assert not leases.open(lease("a"), now=0)
    assert leases.take_orders(now=0) == []


def test_remembered_ids_are_bounded():
    recent = RecentIds(capacity=2)
    for lease_id in "abc":
        recent.add(lease_id)
    assert [lease_id in recent for lease_id in "abc"] == [False, True, True]


def test_a_closed_lease_is_reported_only_when_its_last_reader_has_left():
    holds = Holds()
    holds.open(lease("a"))
    assert holds.begin_read("a", "reader", False) == lease("a")
    assert holds.close("a") == ["reader"]
    assert holds.begin_read("a", "late", False) is None
    assert holds.take_finished() == set()
    holds.end_read("reader")
    assert holds.take_finished() == {"request-a"}


def test_a_ticket_is_spent_by_its_load_and_returned_once():
    loads = Loads()
    loads.accept("r", "ticket")
    loads.start("r", (1,), ((5,),), 0)
    assert not loads.is_waiting("r")
    assert loads.drop("r") is None
    loads.cancel("r")
    loads.cancel("r")
    assert loads.take_orders() == [Start("r", "ticket", (1,), ((5,),)), Cancel("r")]
    assert loads.finish("r").ticket == "ticket"
    assert loads.finish("r") is None


def test_one_failed_rank_fails_the_load():
    loads, error = Loads(), TransferError(Reason.CUT, "gone")
    loads.accept("r", "ticket")
    loads.start("r", (0,), ((5,),), 0)
    for outcome in (Outcome(10, 0.2), Outcome(error=error), Outcome(10, 0.1)):
        loads.report("r", outcome)
    assert loads.finish("r").outcome == Outcome(20, 0.2, error)


class PrefillLedgers(RuleBasedStateMachine):
    """The scheduler's ledger and two ranks', through any order of events."""

    ids = st.sampled_from("abcd")

    def __init__(self):
        super().__init__()
        self.now = 0
        self.leases = Leases(lease_secs=10)
        self.ranks = [Holds(), Holds()]
        self.pinned = []
        self.readers = []
        self.reports = Counter()

    @rule(lease_id=ids)
    def finish_a_prefill(self, lease_id):
        request_id = f"request-{len(self.pinned)}"
        if self.leases.open(Open(lease_id, request_id, "digest", ()), self.now):
            self.pinned.append(request_id)

    @rule(lease_id=ids)
    def renew(self, lease_id):
        self.leases.renew(lease_id, self.now)

    @rule(lease_id=ids)
    def release(self, lease_id):
        self.leases.release(lease_id)

    @rule(lease_id=ids, rank=st.integers(0, 1))
    def begin_read(self, lease_id, rank):
        reader = object()
        if opened := self.ranks[rank].begin_read(lease_id, reader, False):
            assert not self.reports[rank, opened.request_id], "a read of freed blocks"
            self.readers.append((rank, opened.request_id, reader))

    @precondition(lambda self: self.readers)
    @rule(index=st.integers(0, 9))
    def end_read(self, index):
        rank, _, reader = self.readers.pop(index % len(self.readers))
        self.ranks[rank].end_read(reader)

    @rule(secs=st.integers(0, 7))
    def step(self, secs):
        self.now += secs
        orders = self.leases.take_orders(self.now)
        for rank, holds in enumerate(self.ranks):
            for order in orders:
                holds.open(order) if isinstance(order, Open) else holds.close(order.lease_id)
            for request_id in holds.take_finished():
                assert (rank, request_id) not in [reader[:2] for reader in self.readers]
                self.reports[rank, request_id] += 1

    def teardown(self):
        while self.readers:
            self.end_read(0)
        self.step(10)
        assert self.reports == {(rank, r): 1 for rank in (0, 1) for r in self.pinned}


TestEveryPinIsReportedOnceAndNeverDuringARead = PrefillLedgers.TestCase
TestEveryPinIsReportedOnceAndNeverDuringARead.settings = settings(max_examples=60)


class DecodeLedger(RuleBasedStateMachine):
    """Tickets that load on two ranks, are hit locally, fail, are preempted or are aborted."""

    ids = st.integers(0, 3)

    def __init__(self):
        super().__init__()
        self.loads = Loads()
        self.accepted, self.released, self.started = [], [], []
        self.writing = {}  # the ranks that have yet to report each load
        self.failed = set()

    @rule()
    def admit(self):
        self.accepted.append(ticket := str(len(self.accepted)))
        self.loads.accept(ticket, ticket)

    @rule(number=ids, lacks_blocks=st.booleans())
    def allocate(self, number, lacks_blocks):
        """vLLM does this again after a preemption or a failure."""
        if lacks_blocks and self.loads.is_waiting(str(number)):
            self.loads.start(str(number), (0,), ((1,),), 0)
        else:
            self.release(self.loads.drop(str(number)))

    @rule(number=ids)
    def abort(self, number):
        self.release(self.loads.drop(str(number)))
        self.loads.cancel(str(number))

    @rule()
    def step(self):
        for order in self.loads.take_orders():
            if isinstance(order, Start):
                self.started.append(order.request_id)
                self.writing[order.request_id] = {0, 1}
            assert order.request_id in self.started, "a cancel overtook its start"

    @rule(number=ids, rank=st.integers(0, 1), fails=st.booleans())
    def report(self, number, rank, fails):
        if rank not in (ranks := self.writing.get(request_id := str(number), ())):
            return
        ranks.remove(rank)
        self.failed |= {request_id} if fails else set()
        error = TransferError(Reason.CUT, "gone") if fails else None
        self.loads.report(request_id, Outcome(1, error=error))
        if not ranks:
            load = self.loads.finish(request_id)
            assert load.outcome.num_bytes == 2
            assert (load.outcome.error is not None) == (request_id in self.failed)
            assert self.loads.finish(request_id) is None
            self.release(load.ticket)

    def release(self, ticket):
        if ticket is not None:
            assert not self.writing.get(ticket), "a lease was released during its read"
            self.released.append(ticket)

    def teardown(self):
        self.step()
        for number in range(len(self.accepted)):
            self.abort(number)
            for rank in (0, 1):
                self.report(number, rank, fails=True)
        assert Counter(self.released) == Counter(self.accepted)
        assert len(set(self.started)) == len(self.started)


TestEveryTicketLoadsAtMostOnceAndIsReleasedOnce = DecodeLedger.TestCase
TestEveryTicketLoadsAtMostOnceAndIsReleasedOnce.settings = settings(max_examples=60)
