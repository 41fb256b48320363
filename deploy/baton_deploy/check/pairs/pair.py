"""The checks of one prefill engine with one decode engine, in order."""

from baton_connector.wire.failure import Reason
from baton_connector.wire.traits import what_to_match
from baton_deploy.check.engine import Engine, Logprobs
from baton_deploy.check.findings import Fault, PairResult, Status
from baton_deploy.check.metrics import Metrics
from baton_deploy.check.pairs import answers
from baton_deploy.check.pairs.answers import Reference, References
from baton_deploy.check.pairs.blocks import check_blocks
from baton_deploy.check.pairs.handover import Handover
from baton_deploy.check.pairs.overlap import can_overlap, check_overlap
from baton_deploy.check.prompts import Prompt, lengths_around

_FIRST_TOKENS = 16
_USUAL_BLOCK_TOKENS = 128  # for engines that do not tell theirs


class Pair:
    def __init__(self, handover: Handover, references: References) -> None:
        self.handover = handover
        self._prefill, self._decode, self._model = handover.prefill, handover.decode, handover.model
        self._references = references
        self._answers: list[tuple[Reference, Logprobs]] = []
        self._at_start: dict[Engine, Metrics | None] = {}
        self._is_float32 = False
        self.result = PairResult(self._prefill.url, self._decode.url, self._model)

    async def check(self) -> None:
        run = self.result.run
        # In one order, since two-way engines are also checked the other way round.
        first, second = sorted((self._prefill, self._decode), key=lambda e: (e.role.value, e.url))
        async with first.turn, second.turn:
            if await run("layout", self._check_layout()) and await run("kv", self._check_kv()):
                if await run("answers", self._check_answers()) and can_overlap(self.handover):
                    tolerance = self.result.tolerance or 0.0
                    await run("overlap", check_overlap(self.handover, self._references, tolerance))
                await run("blocks", check_blocks(self.handover, self._at_start))

    async def _check_layout(self) -> str:
        theirs, ours = self._prefill.traits, self._decode.traits
        if self._prefill.has_nixl and self._decode.has_nixl:
            return "NIXL compares the layouts when it connects; only the answers test the weights"
        if self._prefill.has_nixl or self._decode.has_nixl:  # a ticket of Baton's would crash it
            detail = "only one of the two engines has NixlConnector"
            raise Fault("other_connector", detail, "start both with the same --connector")
        if theirs is None or ours is None:
            raise Fault(
                "undecided",
                "an engine does not publish its layout; if KV crosses, they match",
                "start both with this release of Baton, and without --disable-log-stats",
                Status.WARN,
            )
        if differences := ours.differences(theirs):
            # The layers' bytes follow from these, and their own fix would mislead.
            if differences.keys() & {"block_size", "dtype", "kv_dtype"}:
                differences.pop("layers", None)
            raise Fault(
                Reason.OTHER_FINGERPRINT.value,
                "; ".join(
                    f"{name.replace('_', ' ')} is {prefill} on prefill and {decode} on decode"
                    for name, (prefill, decode) in differences.items()
                ),
                f"start both with {' and '.join(dict.fromkeys(map(what_to_match, differences)))}",
            )
        return "the weights, layouts and wire versions match"

    async def _check_kv(self) -> str:
        pair = self.handover
        self._at_start = {engine: await engine.scrape() for engine in (self._prefill, self._decode)}
        # A short prompt first: a failure costs the decode engine little, and connections open.
        async with pair.lease(await pair.new_prompt(_FIRST_TOKENS)) as lease:
            await pair.load(lease, 1)
        fingerprint = lease.ticket.fingerprint if lease.ticket else {}
        told = fingerprint.get("block_size", "")
        block = int(told) if told.isdecimal() else 0
        block = block or self._prefill.block_tokens or _USUAL_BLOCK_TOKENS
        self._is_float32 = fingerprint.get("dtype") == "float32"
        most = (pair.context_tokens or 4 * block) - answers.ANSWER_TOKENS
        self.result.lengths = lengths_around(block, most)
        for length in self.result.lengths:
            key = (self._prefill, self._model, length)
            if key not in self._references:
                self._references[key] = await answers.make_reference(*key)
            self._answers.append((self._references[key], await self._split(self._references[key])))
        return f"KV crossed for prompts of {', '.join(map(str, self.result.lengths))} tokens"

    async def _split(self, reference: Reference) -> Logprobs:
        async with self.handover.lease(Prompt.cold(self._model, reference.tokens)) as lease:
            load = await self.handover.load(lease, answers.ANSWER_TOKENS, answers.WITH_LOGPROBS)
        speeds = filter(None, (self.result.speed, load.speed))
        self.result.speed = max(speeds, key=lambda s: (not s.is_mixed, s.num_bytes), default=None)
        return answers.logprobs_of(self._decode, load.completion)

    async def _check_answers(self) -> str:
        noise = max(reference.noise for reference, _ in self._answers)
        if not self._judge(self._answers, noise):
            return self._describe_match()
        # Rounding has rare large effects, as when it changes a choice of experts. Wrong KV recurs.
        again, apart = [], []
        for length in self.result.lengths:
            reference = await answers.make_reference(self._prefill, self._model, length)
            again.append((reference, await self._split(reference)))
            noise = max(noise, reference.noise)
            # Only on suspicion, as a prefill stalls the decode engine's streams.
            prompt = Prompt.cold(self._model, reference.tokens)
            apart.append(reference.gap_to(await answers.ask_unsplit(self._decode, prompt)))
        # With NIXL nothing else has shown that the weights are the same.
        always_differ = self._decode.has_nixl and min(apart) > answers.tolerance(noise, False)
        if always_differ or max(apart) > answers.TOO_FAR:
            raise Fault(
                "engines_disagree",
                f"with no transfer, the engines' log-probabilities differ by {max(apart):.2g}",
                "compare each with a trusted engine; give both the same weights, chips and flags",
            )
        noise = max(noise, *apart)
        recurs = self._judge(again, noise)
        if not (wrong := self._judge(self._answers + again, noise)):
            return self._describe_match()
        detail = (
            f"with loaded KV, the answer at {', '.join(map(str, wrong))} tokens is not one "
            f"engine's: log-probabilities differ by {self.result.gap:.2g}, and rounding explains "
            f"{self.result.tolerance:.2g}"
        )
        if not recurs:
            fix = "check again; other prompts of these lengths were right"
            raise Fault("undecided", detail, fix, Status.WARN)
        fix = (
            "send this pair no requests. Checksums cover the wire, so suspect the copies to and "
            "from the device: report this with the chips, releases and flags of both engines"
        )
        raise Fault("wrong_kv", detail, fix)

    def _judge(self, compared: list[tuple[Reference, Logprobs]], noise: float) -> list[int]:
        """Record the figures, and return the lengths at which an answer is too far off."""
        gaps = [(len(reference.tokens), reference.gap_to(answer)) for reference, answer in compared]
        self.result.gap = max(gap for _, gap in gaps)
        self.result.tolerance = tolerance = answers.tolerance(noise, self._is_float32)
        return sorted({length for length, gap in gaps if gap > tolerance})

    def _describe_match(self) -> str:
        gap, tolerance = self.result.gap or 0.0, self.result.tolerance or 0.0
        if gap <= answers.EXACT:
            return "the answers are one engine's"
        if tolerance > answers.TOO_FAR:
            raise Fault(
                "undecided",
                f"log-probabilities differ by {gap:.2g}, but one engine's own vary so much that "
                "wrong KV could hide in that",
                "check again with no other traffic, or with a wider --dtype and --kv-cache-dtype",
                Status.WARN,
            )
        return "the answers are one engine's, but for what rounding explains"
