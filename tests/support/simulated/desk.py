"""The real scheduler in virtual time, before engines that do only what a test says of them."""

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import Report
from baton_proxy.routing.policy import DEFAULT_POLICY, Demand, make_policy
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.driver import Driver
from baton_proxy.scheduler.job import Job, Outcome, Placement
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.world import Rules
from baton_proxy.simulation.agenda import Agenda


def prompt_of(*parts):
    """Each part is a name and a number of tokens. Equal parts have equal text."""
    text = b"".join(f"{name} ".encode().ljust(4 * tokens, b".") for name, tokens in parts)
    return Prompt(text, tokens=len(text) // 4)


def is_placed(job):
    return isinstance(job.decision, Placement)


class Desk:
    def __init__(self, *pools, policy=DEFAULT_POLICY, **report):
        """Each engine serves the model `m`, and begins with the figures in `report`."""
        self.agenda, self.decided = Agenda(), []  # the jobs, in the order of their decisions
        self.engines = [Engine(f"e{number}:1", pool) for number, pool in enumerate(pools)]
        rules = Rules({role: make_policy(policy) for role in Role})
        self.scheduler = Scheduler(Fleet(self.engines), rules)
        self.driver = Driver(self.scheduler, self.agenda.time, self.agenda.call_later)
        self.ranks = self.scheduler.world.ranks
        for engine in self.engines:
            engine.note_report(Report(**report), 0)
            engine.mark_healthy({"m": {}})
            self.report(engine)

    @property
    def now(self):
        return self.agenda.time()

    def run(self, secs=0):
        self.agenda.run(secs)

    def report(self, engine, **changes):
        engine.note_report(engine.work.report._replace(**changes), engine.load)
        self.driver.tell(Scheduler.note_report, engine)

    def note_prefill(self, tokens, secs):
        latency = self.ranks[self.engines[0]].latency
        latency.prefill.note(latency.prefill_units(tokens, 0), secs)

    def submit(self, prompt=None, model="m", then=None, **fields):
        """`fields` are the job's and its demand's. `then` gets the job once it is decided."""
        own = {name: fields.pop(name) for name in fields.keys() & Job.__struct_fields__}
        fields = {"answer_tokens": 400, "since": self.now, **fields}
        job = Job(Demand(model, None, prompt, **fields), **own)

        def on_decided():
            self.decided.append(job)
            if then is not None:
                then(job)

        if self.driver.submit(job):
            on_decided()
        else:
            self.driver.listen(job, on_decided)
        return job

    def begin(self, job, cached_tokens=None):
        """End a placed job's prefill, on whichever engine, and give it its first token."""
        if is_split := job.decision.prefill is not None:
            outcome = Outcome(job.demand.prompt.tokens, cached_tokens)
            self.driver.tell(Scheduler.note_prefilled, job, outcome)
        self.driver.tell(Scheduler.note_sent, job, is_split)
        self.driver.tell(Scheduler.note_output, job)

    def end(self, job, outcome=None):
        self.driver.tell(Scheduler.note_ended, job, outcome)
