"""Starting an attempt on a model, and teaching the client's memory how it went."""

from collections.abc import Mapping
from functools import partial

from .._attempt.attempt import Attempt, News
from .._attempt.deadlines import Deadlines
from .._base import clock
from .._base.errors import (
    AuthError,
    BadRequest,
    BrokenToolCall,
    ContextOverflow,
    EmptyCompletion,
    InvalidOutput,
    LLMError,
    RateLimited,
    StartTimeout,
    Timeout,
)
from .._base.policy import Policy
from .._base.threads import Mailbox
from .._http.request import HttpRequest
from .._protocols.failures.reports import is_filtered
from .._protocols.requests.request import Request
from .candidate import Candidate
from .fallbacks import hint_of, is_too_long
from .report import log_health

#: Fields of a body with which a request adds to a conversation at the server, or starts a job.
STATE_FIELDS = ("conversation", "background")
_DEFAULT_WINDOW = Policy().start_timeout or 0


class Sent:
    """An attempt, with the model that it went to and its turn at that model's rate limit."""

    def __init__(
        self,
        number: int,
        candidate: Candidate,
        request: Request,
        inbox: Mailbox[News | None],
        total_due: float,
        *,
        deliver: bool,
        may_overlap: bool,
    ) -> None:
        assert candidate.body is not None and candidate.turn is not None
        model, endpoint = candidate.model, candidate.model.endpoint
        self.candidate = candidate
        self._request = request = model.own_request(request)
        self._body = candidate.body
        self._refused_forms = candidate.refused_forms
        self._turn = candidate.turn
        self._may_overlap = may_overlap
        self._wake = partial(inbox.put, None)
        self._has_responded = False
        policy, now = candidate.usual_policy(request), clock.now()
        limit = policy.start_timeout if model.streaming else policy.request_timeout
        #: The time that the model has to start in, not counting a long window. Always finite.
        self.window = min(limit or _DEFAULT_WINDOW, total_due - now)
        policy = candidate.take_long_window(policy)
        self.attempt = Attempt(
            number,
            endpoint,
            endpoint.reader(request, self._body, collect_events=deliver),
            Deadlines(policy, now, total_due, streaming=model.streaming),
            inbox,
            signals_start=deliver or may_overlap,
        )

    def start(self, trace_headers: Mapping[str, str]) -> None:
        model, request, body = self.candidate.model, self._request, self._body

        def prepare() -> HttpRequest:
            outgoing = model.endpoint.outgoing(request, body, model.streaming)
            if trace_headers:
                outgoing.headers = {**trace_headers, **outgoing.headers}
            return outgoing

        if self._may_overlap:
            self.candidate.health.waiting.add(self._wake)
        self.attempt.start(prepare, model.send, self._turn.answered)

    @property
    def changes_state(self) -> bool:
        return changes_state(self._request.extra_body)

    @property
    def may_be_repeated(self) -> bool:
        """Whether another attempt would do nothing twice at the server, but generate."""
        attempt = self.attempt
        return not (
            attempt.ran_provider_tool or (self.changes_state and attempt.may_have_been_accepted)
        )

    def close(self) -> None:
        """Give back what the attempt held. It takes no lock, and is safe to repeat."""
        self.candidate.health.waiting.discard(self._wake)
        self._turn.leave()

    def adapt(self, error: LLMError) -> bool:
        """If the server refused something that we chose, plan the next form and return True."""
        if not isinstance(error, BadRequest) or is_filtered(error):
            return False
        candidate, said = self.candidate, self.attempt.error_body[:16384].decode(errors="replace")
        form = candidate.model.endpoint.refused_form(
            said or str(error), self._request, candidate.model.streaming, self._refused_forms
        )
        if form is None or form in self._refused_forms:
            return False
        candidate.refused_forms |= {form}
        candidate.body = None
        return True

    def responded(self, *, whole: bool) -> None:
        """Learn from an answer, or from its beginning."""
        attempt, candidate = self.attempt, self.candidate
        began = attempt.started or attempt.ended
        assert began is not None
        if not self._has_responded:
            self._has_responded = True
            if not self._request.flex:  # its wait is the provider's queue
                candidate.latency.started(began - attempt.began)
            if not self._refused_forms <= candidate.memory.refused_forms:
                candidate.memory.remember_refused(self._refused_forms)
        candidate.health.responded(attempt.began, began, whole=whole)
        if candidate.health.announce(down=False):
            log_health(attempt.endpoint, None)

    def lost(self) -> None:
        """Learn from a silence that another attempt has cut short."""
        attempt = self.attempt
        if attempt.started is None and not self._request.flex:
            assert attempt.ended is not None
            is_long = attempt.ended - attempt.began >= self.window / 2
            self._blame("no output", weight=2 if is_long else 1, silent=True)

    def failed(self, error: LLMError, policy: Policy, *, retrying: bool) -> None:
        """Learn from an error. `retrying` is whether this call may ask the model again."""
        attempt, candidate, hint = self.attempt, self.candidate, hint_of(error)
        assert attempt.ended is not None
        candidate.count_start_timeouts(timed_out=isinstance(error, StartTimeout))
        if self._request.flex and error.transient:  # that tier has no capacity, which is normal
            return
        if isinstance(error, RateLimited) and not is_too_long(hint, policy):
            if error.transient:
                self._turn.refused(attempt.ended, hint, policy, retrying=retrying)
            return
        if _is_about_the_prompt(error) or self._was_cut_while_answering():
            return
        if hint:
            rest = min(hint, policy.retry_after_max or hint)
            candidate.health.resting_until = attempt.ended + rest
        timed_out = isinstance(error, Timeout)
        self._blame(error.reason, weight=2 if timed_out else 1, silent=timed_out)

    def _was_cut_while_answering(self) -> bool:
        """Whether the total deadline ended an answer that was still coming, and not a stall."""
        attempt = self.attempt
        if attempt.timed_out != "total" or attempt.started is None:
            return False
        assert attempt.ended is not None
        half = (attempt.ended - attempt.began) / 2
        wait = attempt.waiting(attempt.ended, half)
        return not (wait and wait.phase == "idle" and wait.elapsed > half)

    def _blame(self, reason: str, *, weight: int, silent: bool) -> None:
        attempt, health = self.attempt, self.candidate.health
        assert attempt.ended is not None
        sent, now, late = attempt.began, attempt.ended, attempt.started is not None
        if silent and not late and now - sent < (self.candidate.latency.usual() or 0):
            return  # it was not given the time that it usually takes
        is_probe = self.candidate.probe > 0
        health.failed(sent, now, weight=weight, late=late, silent=silent, probe=is_probe)
        if self._may_overlap and health.announce(down=True):  # other calls do not act on it
            log_health(attempt.endpoint, reason)


def changes_state(extra_body: Mapping[str, object]) -> bool:
    return any(map(extra_body.get, STATE_FIELDS))


def ends_the_call(error: LLMError) -> bool:
    """Whether this is the model's answer to the request, which no other is asked to overrule."""
    is_cut = not error.transient and error.partial and error.partial.finish_reason == "length"
    return bool(is_cut) or is_filtered(error) or isinstance(error, InvalidOutput)


def _is_about_the_prompt(error: LLMError) -> bool:
    """Whether the next prompt might well be answered, so that this says nothing of an outage."""
    if isinstance(error, BadRequest):
        return error.status != 404
    if isinstance(error, AuthError):
        return error.status == 403  # which a firewall gives to one prompt
    kinds = ContextOverflow, EmptyCompletion, BrokenToolCall
    return isinstance(error, kinds) or ends_the_call(error)
