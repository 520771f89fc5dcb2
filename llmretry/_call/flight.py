"""An attempt in flight: what the routing rules have sent, joined to the real request."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from .._attempt.attempt import Attempt, News
from .._attempt.deadlines import Deadlines
from .._base import clock
from .._base.errors import LLMError, RateLimited, TotalTimeout
from .._base.reply import AttemptRecord, Reply, Usage
from .._base.threads import Mailbox
from .._http.request import HttpRequest
from .._memory.stated import limits_in
from .blame import Blame, blame_for
from .effects import Effects
from .model import Model
from .question import ModelRequest
from .route import Sent

_CHARACTERS_PER_TOKEN = 4


class Flight:
    def __init__(
        self,
        sent: Sent,
        request: ModelRequest,
        inbox: Mailbox[News | None],
        total_due: float,
        *,
        deliver: bool,
        may_race: bool,
    ) -> None:
        self.sent, self.request, self.model = sent, request, sent.route.model
        self.attempt = Attempt(
            request.reader(collect_events=deliver),
            Deadlines(sent.policy, sent.at, total_due, streaming=self.model.streaming),
            inbox,
            signals_start=deliver or may_race,
        )
        #: Output that came while another attempt was the winner.
        self.backlog: list[Any] = []
        #: Whether the caller has been given any of its output.
        self.is_shown = False
        #: Whether it was hung up on after its call had ended.
        self.is_given_up = False

    def start(self, trace_headers: Mapping[str, str]) -> None:
        request = self.request

        def prepare() -> HttpRequest:
            outgoing = request.outgoing()
            if trace_headers:
                outgoing.headers = {**trace_headers, **outgoing.headers}
            return outgoing

        self.attempt.start(prepare, self.model.send, self)

    def hang_up(self) -> None:
        """It takes no lock, so it is safe in a signal handler."""
        self.attempt.hang_up()
        self.sent.gate.leave_turn()

    def stop(self) -> None:
        self.attempt.stop()
        self.sent.gate.leave_turn()

    # On the worker.

    def headers_came(self, status: int, headers: Mapping[str, str]) -> None:
        now = clock.now()
        if stated := limits_in(headers, now - self.sent.at, time.time()):
            self.sent.gate.heard(stated, status, now)

    def answer_came(self) -> None:
        self.sent.gate.answered(clock.now())

    # After the verdict.

    @property
    def may_be_repeated(self) -> bool:
        """Whether another attempt would do nothing twice at the server, but generate."""
        may_have_written = self.sent.terms.effects is Effects.WRITES
        return not (
            self.attempt.ran_provider_tool
            or (may_have_written and self.attempt.may_have_been_accepted)
        )

    def blame(self, error: LLMError) -> Blame:
        if isinstance(error, TotalTimeout) and self.attempt.was_flowing:
            return Blame.PROMPT  # the answer was only too long
        return blame_for(error, self.sent.policy)

    def explained(self, error: LLMError) -> LLMError:
        """`error`, with where it came from and anything of ours that may have caused it."""
        if isinstance(error, RateLimited):
            self.sent.route.explained(error)
        return placed(error, self.model, self.sent.number)

    def record(self, outcome: str, result: Reply | LLMError | None, now: float) -> AttemptRecord:
        """How it went. An attempt that is still running is recorded as it stands `now`."""
        attempt, model, endpoint = self.attempt, self.model, self.model.endpoint
        if isinstance(result, Reply):
            reply = result
        else:
            reply = Reply() if attempt.ended is None else attempt.reply_so_far()
        usage, first = reply.usage if attempt.status else Usage(), attempt.first_payload
        return AttemptRecord(
            self.sent.number,
            endpoint.model,
            outcome,
            (attempt.ended or now) - attempt.began,
            None if first is None else first - attempt.began,
            usage,
            endpoint.base.netloc,
            attempt.status,
            getattr(result, "request_id", None) or reply.request_id,
            model.name,
            self._estimate(reply, usage),
        ).priced_by(model.price(half=self.sent.terms.is_flex))

    def _estimate(self, reply: Reply, usage: Usage) -> Usage | None:
        """What may be billed, if the provider has not said. A count that came early may be low."""
        attempt = self.attempt
        if usage.input_tokens is not None and usage.output_tokens is not None:
            if reply.raw_finish_reason or attempt.reader.progress.ended:
                return None
        elif (attempt.status or 0) >= 300 or (attempt.ended and not attempt.may_have_been_accepted):
            return None
        arguments: Sequence[object] = [call.arguments for call in reply.tool_calls]
        size = len(reply.text) + len(reply.reasoning) + sum(len(str(each)) for each in arguments)
        return Usage(
            usage.input_tokens or self.sent.route.demand().input_tokens,
            max(usage.output_tokens or 0, -(-size // _CHARACTERS_PER_TOKEN)),
            usage.cached_tokens,
            usage.reasoning_tokens,
            usage.cache_write_tokens,
        )


def placed(error: LLMError, model: Model, attempt: int = 0) -> LLMError:
    """`error`, marked with the model and the attempt that it came from."""
    endpoint = model.endpoint
    error.provider, error.protocol = endpoint.label or endpoint.name, endpoint.protocol_name
    error.model, error.attempt = endpoint.model, attempt
    return error
