"""Defines `Route`, which holds all that the proxy must know about one API path."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from msgspec import Raw

from baton_connector.wire.ticket import ask_for_ticket
from baton_proxy.dialects import turns
from baton_proxy.dialects.dialect import Dialect
from baton_proxy.formats import loose_json
from baton_proxy.formats.body import PROMPT_KEYS, TICKET_KEY, Body
from baton_proxy.formats.errors import ApiError
from baton_proxy.routing.prompt import Prompt
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.tuning import ANSWER_TOKENS
from baton_proxy.teams.team import Answers

# vLLM rejects the first without streaming, and the second above the token limit.
_NOT_FOR_PREFILL = ("stream_options", "min_tokens")
# The first would cut the answer off a prompt of ids. With the second, vLLM 0.35 ignores the ids.
_NOT_FOR_IDS = ("truncate_prompt_tokens", "return_prompt_text")
# Rewriting more would hold up every stream, and no engine would tokenise it in time.
MAX_TOKENIZED_BYTES = 2 << 20
_VAST = 1 << 24  # no engine takes a larger count or limit, and sums of these fit 64 bits
ALWAYS, NEVER = (), (math.inf,)  # as releases of vLLM
PRIORITY_HEADER = b"x-vllm-priority"
_SESSION_HEADERS = (
    b"x-session-id",
    b"x-claude-code-session-id",
    b"x-session-affinity",  # OpenCode's
    b"session-id",  # these two are Codex's
    b"session_id",
)


class Question(NamedTuple):
    """A call to an engine, and the field of its answer that is wanted."""

    path: str
    key: str
    body: bytes


class Route:
    """One API path. The base class passes through; one that splits has `limit_keys` and a `plan`.

    The other defaults suit vLLM's routes that generate, and a route replaces those that do not.
    """

    limit_keys: ClassVar[tuple[str, ...]] = ()  # they bound the answer's length; the last wins
    default_limit: ClassVar[int | None] = None
    prompt_keys: ClassVar[tuple[str, ...]] = PROMPT_KEYS  # vLLM ignores other routes' fields
    prefill_changes: ClassVar[Mapping[str, object]] = {}  # beyond the limit and the ticket
    # Whether its streams report the prompt's token count only when they end.
    counts_prompt_last: ClassVar[bool] = False
    heeds_rank: ClassVar[bool] = True  # or vLLM chooses among the ranks behind a port by itself
    continues_from: ClassVar[tuple[int, ...]] = (0, 30)  # the first vLLM to take `prompt_of_ids`
    takes_media: ClassVar[bool] = True  # as vLLM's own parts, with their ids and embeddings
    stores: ClassVar[bool] = False  # an engine may keep its answers, under their `request_id`

    def __init__(
        self,
        path: str,
        dialect: type[Dialect] = Dialect,
        method: str | None = "POST",
        takes_json: bool = True,
        needs_core: bool = True,
        keeps_salt_from: tuple[float, ...] = ALWAYS,
    ) -> None:
        self.path = path
        self.dialect = dialect  # of its events
        self.method = method  # None takes any
        self.takes_json = takes_json
        # Whether an answer proves that the engine's core works; its front end tokenises alone.
        self.needs_core = needs_core
        self.keeps_salt_from = keeps_salt_from  # before that release, vLLM ignores `cache_salt`

    def matches(self, path: str) -> bool:
        """Return whether `path` is this route's. Only routes with a variable part need it."""
        return False

    def runs_tools(self, body: Body) -> bool:
        """Return whether an engine may run a tool by itself, and then generate again."""
        return False

    def in_own_shape(self, error: ApiError) -> ApiError:
        """Return one of the proxy's errors as this route's clients expect it."""
        return error

    def plan(self, body: Body) -> Unsplit | None:
        """Return why a request must run unsplit, or None."""
        return Unsplit.PASS_THROUGH

    # Its place in the queue and on an engine. `header` finds a header by its name in lower case.

    def priorities(
        self, body: Body, header: Callable[[bytes], bytes | None]
    ) -> tuple[int | None, int | None]:
        """Return the priorities in the header, which wins, and in the body. Lower goes first."""
        in_header = None
        if (given := header(PRIORITY_HEADER)) is not None:
            with contextlib.suppress(ValueError):
                in_header = int(given)
        return in_header, number(body, "priority")

    @property
    def takes_priority(self) -> bool:
        """Whether the route accepts a `priority` field in its body."""
        return self.needs_core and self.takes_json

    def session_id(self, body: Body, header: Callable[[bytes], bytes | None]) -> bytes | None:
        own, extras = body.value("session_id"), body.value("vllm_xargs")
        if not (own and isinstance(own, str)):
            if given := next(filter(None, map(header, _SESSION_HEADERS)), None):
                return given
            own = extras.get("session_id") if isinstance(extras, dict) else None
        return own.encode(errors="replace") if own and isinstance(own, str) else None

    def choices(self, body: Body) -> int:
        """Return how many answers the request asks for. Each takes a slot of its engine."""
        return max(1, number(body, "n") or 1) if self.limit_keys else 1

    def answers(self, body: Body) -> Answers:
        """Return what the request may make an engine generate, which its team must have left."""
        if not self.limit_keys:
            return Answers(1, 0, 0)
        return answers_of(body, self.choices(body), self.token_limit(body) or self.default_limit)

    def shows_first_token(self, body: Body) -> bool:
        """Whether a stream's first output comes with the end of its prefill."""
        return (
            "include_reasoning" not in body.fields or body.value("include_reasoning") is not False
        )

    # Its legs

    def token_limit(self, body: Body) -> int | None:
        for key in reversed(self.limit_keys):
            if key in body.fields and (limit := number(body, key)) is not None:
                return limit
        return None

    def answer_tokens(self, body: Body) -> int:
        """Return the most tokens that the answer may have or, without a limit, an estimate."""
        if not self.limit_keys:
            return 0
        return max(1, self.token_limit(body) or self.default_limit or ANSWER_TOKENS)

    def prefill_body(self, body: Body, lease_id: str, early_lease_id: str | None) -> bytes:
        changes = self._one_token()
        # Only the proxy can have put anything under this key: a continued stream's prompt.
        hint = ask_for_ticket(lease_id, early_lease_id)
        changes[TICKET_KEY] = {**hint, **(body.value(TICKET_KEY) or {})}
        return body.splice(changes, drop=_NOT_FOR_PREFILL)

    def continue_from(self, body: Body, ids: list[int], carried: int, left: int | None) -> Body:
        """Return a body whose prompt is `ids`, with `carried` tokens of output and `left` to go."""
        changes: dict[str, object] = {} if left is None else dict.fromkeys(self.limit_keys, left)
        if min_tokens := number(body, "min_tokens"):
            changes["min_tokens"] = max(0, min_tokens - carried)
        return body.changed(changes | self.prompt_of_ids(ids), drop=_NOT_FOR_IDS)

    def trial_of_ids(self, body: Body) -> Question:
        """Build a trial call, whose usage counts one prompt token if the engine accepts ids."""
        changes = {**self._one_token(), **self.prompt_of_ids([0])}
        return Question(self.path, "usage", body.splice(changes, drop=_NOT_FOR_PREFILL))

    def _one_token(self) -> dict[str, object]:
        return {**dict.fromkeys(self.limit_keys, 1), "stream": False, **self.prefill_changes}

    # Its prompt

    def prompt_tokens(self, body: Body) -> int:
        """Estimate the prompt's tokens from its size alone."""
        return turns.prompt_tokens(body)

    def read_prompt(self, body: Body) -> Prompt:
        return turns.read_prompt(body, self.prompt_keys)

    def prompt_of_ids(self, ids: list[int]) -> dict[str, object]:
        """Return the fields that make an engine prefill `ids` instead of the request's prompt."""
        return {TICKET_KEY: {"prompt_token_ids": ids}}

    def for_tokenizing(self, body: Body) -> bytes | list[int] | None:
        """Return the prompt as a body for `/tokenize`, or as ids if it is ids, or else None."""
        if body.num_bytes > MAX_TOKENIZED_BYTES:
            return None
        if turns.is_text_only(body) and (chat := turns.as_chat(body)) is not None:
            return loose_json.encode({"model": body.model(), **chat})
        return None

    def for_counting(self, body: Body) -> Question | int | None:
        """Return the number of the prompt's tokens, or the call that asks for it."""
        if isinstance(prompt := self.for_tokenizing(body), bytes):
            return Question("/tokenize", "count", prompt)
        return None if prompt is None else len(prompt)


def answers_of(sampling: Body, count: int, limit: int | None) -> Answers:
    limit = min(limit, _VAST) if limit and limit > 0 else None
    least = (
        None
        if sampling.is_true("ignore_eos")
        else min(max(0, number(sampling, "min_tokens") or 0), _VAST)
    )
    return Answers(min(count, _VAST), least, limit)


def number(body: Body, key: str) -> int | None:
    """Read a field as an integer, or return None. Like vLLM, it accepts 3.0 and "3"."""
    if key not in body.fields or isinstance(value := body.value(key), Raw):
        return None
    try:
        return value if isinstance(value, int) else int(float(value))
    except (TypeError, ValueError, OverflowError):
        return None
