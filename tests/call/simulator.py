"""Drives the real routing rules and the real memory on a simulated clock, with no thread.

A server is a function from the time and a call to an `Answer`. A `World` runs any number of calls
against such servers, from any number of processes, which may share one memory.
"""

import heapq
import random
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from math import inf

import llmretry
from llmretry._base import policy
from llmretry._base.reply import Usage
from llmretry._call.blame import blame_for
from llmretry._call.effects import Effects
from llmretry._call.route import Sent, Terms
from llmretry._call.routing import Prepare, Routing, Wait
from llmretry._memory.ledger import Demand
from llmretry._memory.stated import limits_in


@dataclass
class Answer:
    """It `begins` so many seconds after the request, or never, and `ends` so many after it."""

    begins: float = 0.5
    ends: float = 1.0
    #: Makes the error that it ends with, if any. "mend" is one that another request mends.
    error: object = None
    headers: dict = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)


def quick(begins=0.5, lasts=0.5):
    return Answer(begins, begins + lasts)


def refusal(kind=llmretry.ProviderError, after=0.05, **fields):
    fields = fields or ({"status": 503} if kind is llmretry.ProviderError else {})
    return Answer(inf, after, partial(kind, **fields))


def broken(begins=0.5):
    return Answer(begins, begins + 0.25, llmretry.TruncatedStream)


HANG = Answer(inf, inf)
STALL = Answer(0.5, inf)


def between(start, end, fault, otherwise=None):
    """A server that has an outage."""
    return lambda now, call: fault if start <= now < end else otherwise or quick()


def in_turn(*answers):
    """A server that gives these in turn, and then the last again."""
    answers = list(answers)
    return lambda now, call: answers.pop(0) if answers[1:] else answers[0]


def client_of(names, **options):
    """A real client, of which only the settings and the memory are used."""
    options = {"fallbacks": list(names[1:]), "memory": False, **options}
    return llmretry.Client(names[0], protocol="chat", base_url="http://127.0.0.1:9", **options)


class World:
    def __init__(self, seed=0, **servers):
        self.servers = {
            name: server if callable(server) else in_turn(server)
            for name, server in servers.items()
        }
        self.now, self.seed, self.rng = 0.0, seed, random.Random(seed)
        self.calls = []
        self.requests = Counter()
        self._agenda, self._order = [], count()

    def client(self, **options):
        return client_of(list(self.servers), **options)

    def at(self, time, action):
        if time < inf:
            heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action))

    def run(self):
        uniform, policy._uniform = policy._uniform, random.Random(self.seed).uniform
        try:
            for steps in count():
                if not self._agenda:
                    return self
                assert steps < 5_000_000, "it never ends"
                self.now, _, action = heapq.heappop(self._agenda)
                action()
        finally:
            policy._uniform = uniform

    def start(self, client, at=None, **options):
        call = Call(self, client, **options)
        self.at(self.now if at is None else at, call.begin)
        return call

    def call(self, client, **options):
        """One call, and all that follows from it."""
        call = self.start(client, **options)
        self.run()
        return call

    def callers(self, clients, until, pause=0.0, since=0.0, options=dict):
        """Each client makes one call after another, as a worker process does."""

        def go_on(client, at):
            if at < until:
                self.start(client, at, then=lambda: go_on(client, self.now + pause), **options())

        for client in clients:
            go_on(client, since + self.rng.random() * pause)
        return self

    def arrivals(self, client, rate, until, options=dict):
        time = self.now
        while (time := time + self.rng.expovariate(rate)) < until:
            self.start(client, time, **options())
        return self

    @property
    def failures(self):
        return sum(call.error is not None for call in self.calls)

    @property
    def extra(self):
        return self.requests.total() - len(self.calls)

    def share_of(self, name, since=0):
        answered = [call.by for call in self.calls if call.began >= since]
        return answered.count(name) / len(answered)

    def back_after(self, end, name="a"):
        return min(c.began for c in self.calls if c.by == name and c.began >= end) - end


class Call:
    """With `streams`, its caller is given the winner's output as it comes, and keeps it."""

    def __init__(self, world, client, *, streams=False, terms=None, low=False, tokens=0, then=None):
        self.world, self.client, self.models, self.then = world, client, client._models, then
        self.streams, self.terms, self.low, self.tokens = streams, terms or Terms(), low, tokens
        self.by = self.error = self.seconds = None
        #: Each attempt, when each was hung up on, and those whose output the caller was given.
        self.sent, self.hung_up, self.shown = [], {}, []
        #: After each failure that left nothing running, who was said to be next, and how soon.
        self.foretold = []
        self._wake_at = inf

    @property
    def order(self):
        return "".join(sent.route.model.name for sent in self.sent)

    @property
    def times(self):
        """When each attempt was sent, from the start of the call."""
        return [round(sent.at - self.began, 2) for sent in self.sent]

    def begin(self):
        world = self.world
        self.began = world.now
        world.calls.append(self)
        wake = lambda: world.at(world.now, self._advance)  # noqa: E731
        self.routing = Routing(self.models, world.now, wake, is_low=self.low)
        self._prepare(self.routing.routes[0])
        self._advance()

    def _prepare(self, route):
        name = route.model.name
        terms = self.terms.get(name, Terms()) if isinstance(self.terms, dict) else self.terms
        if terms is None:
            route.is_dropped = True
        route.terms = terms
        route.demand = lambda: Demand(self.tokens, declared=route.model.limits)

    def _advance(self):
        world = self.world
        while self.seconds is None:
            step = self.routing.next_step(world.now)
            if isinstance(step, Prepare):
                self._prepare(step.route)
            elif isinstance(step, Sent):
                self._send(step)
            elif not isinstance(step, Wait):
                self._end(step)
            elif step.until > world.now:
                # As the runner does, it looks again each second, and so hears what others found.
                until = inf if self.routing.winner else min(step.until, world.now + 1)
                if until < self._wake_at or self._wake_at <= world.now:
                    self._wake_at = until
                    world.at(until, partial(self._wake, until))
                return

    def _wake(self, time):
        if time == self._wake_at:
            self._advance()

    def _send(self, sent):
        world, name, total_due = self.world, sent.route.model.name, self.routing.total_due
        self.sent.append(sent)
        world.requests[name] += 1
        answer = world.servers[name](world.now, self)
        begins, ends, error = (
            answer.begins if sent.route.streams else inf,
            answer.ends,
            answer.error,
        )
        if min(begins, ends) > sent.window:
            kind = llmretry.StartTimeout if sent.route.streams else llmretry.RequestTimeout
            begins, ends, error = inf, sent.window, kind
        elif ends == inf:
            ends, error = begins + sent.policy.idle_timeout, llmretry.IdleTimeout
        if sent.at + ends > total_due:
            ends, error = total_due - sent.at, llmretry.TotalTimeout
        if answer.headers:
            self._news(sent, min(begins, ends), self._headers_came, answer)
        if begins <= ends:
            self._news(sent, begins, self._began)
        self._news(sent, ends, *((self._failed, error) if error else (self._answered, answer)))

    def _news(self, sent, after, hear, *news):
        def tell():
            if sent not in self.hung_up:
                hear(sent, *news)
                self._advance()

        self.world.at(sent.at + after, tell)

    def _headers_came(self, sent, answer):
        now = self.world.now
        if stated := limits_in(answer.headers, now - sent.at, now):
            sent.gate.heard(stated, 429 if answer.error else 200, now)

    def _began(self, sent):
        if self.seconds is not None:  # it has outlived its call
            sent.route.learn_of_beginning(sent, self.world.now)
            self._hang_up([sent])
        else:
            self._hang_up(self.routing.began(sent, self.world.now))
            self._show()

    def _show(self):
        if self.streams and self.routing.winner and self.routing.winner not in self.shown:
            self.shown.append(self.routing.winner)
            self._hang_up(self.routing.commit())

    def _answered(self, sent, answer):
        routing, now = self.routing, self.world.now
        if not sent.has_begun:
            if self.seconds is not None or routing.committed not in (None, sent.route):
                self._began(sent)
                return
            sent.route.learn_of_beginning(sent, now)
        sent.gate.answered(now)
        sent.gate.settle(answer.usage, now)
        self._hang_up(routing.answered(sent))
        self.by = routing.winner.route.model.name
        self._end(None)

    def _failed(self, sent, make_error):
        routing, now = self.routing, self.world.now
        error = llmretry.BadRequest() if make_error == "mend" else make_error()
        error.attempt, blame = sent.number, blame_for(error, sent.policy)
        if self.seconds is not None:
            sent.route.learn_of_failure(sent, error, blame, now)
            self._hang_up([sent])
            return
        may_have_written = sent.terms.effects is Effects.WRITES and not _was_refused(error)
        if make_error == "mend":
            self._hang_up(routing.mended(sent, error))
        elif routing.failed(sent, error, blame, now, final=sent in self.shown or may_have_written):
            self._end(error)
        sent.gate.leave_turn()
        if self.seconds is None:
            self._show()
            if not routing.running and (retry := routing.next_retry(now)):
                self.foretold.append((retry[0].model.name, retry[1]))

    def _hang_up(self, attempts):
        for sent in attempts:
            self.hung_up.setdefault(sent, round(self.world.now - self.began, 2))
            sent.gate.leave_turn()
            if (model := sent.route.known.model).leftover and model.leftover[1].args[0] == [sent]:
                model.drop_leftover(model.leftover[1])

    def _end(self, error):
        self.error, self.seconds = error, self.world.now - self.began
        for route in self.routing.routes:
            route.leave_gate()
        for sent in self.routing.running:
            if error or not sent.outlive_call(partial(self._hang_up, [sent]), self.world.now):
                self._hang_up([sent])
        if self.then:
            self.then()


def _was_refused(error):
    return 400 <= (getattr(error, "status", None) or 0) < 500
