"""Calls that meet a limit through the real routing rules, gate and pacer, on a simulated clock."""

import math
from functools import partial

import llmretry
from llmretry._map.pool import most_running
from llmretry._map.seats import Seat, Seats

from ..call.simulator import Answer, Call, World, refusal

#: Seconds that a thread takes to start a call.
START = 0.0002


class Simulation(World):
    """One client, and one server that refuses what `limit` tells it to.

    `spread` is the deviation of the logarithm of an answer's latency. `trip` is the longest that a
    request or its response is on the way.
    """

    def __init__(self, limit, latency=0.05, *, hints=True, spread=0, trip=0.002, seed=0):
        super().__init__(seed, model=self._serve)
        self.limit, self.latency, self.hints = limit, latency, hints
        self.spread, self.trip, self.refusals = spread, trip, 0
        self._client = self.client(retry_after_max=None)
        self.known = self._client._models[0].known

    @property
    def answers(self):
        """When each call that was answered began and ended."""
        return [(call.began, call.began + call.seconds) for call in self.calls if call.by]

    @property
    def seconds(self):
        """When the last answer came."""
        return max(ended for _, ended in self.answers)

    def threads(self, prompts, threads=16):
        """A fixed number of threads, each of which takes a prompt when it has finished one."""
        prompts = iter(range(prompts))

        def take_prompt():
            if (prompt := next(prompts, None)) is not None:
                _Call(self, self._client, prompt, then=go_on).begin()

        def go_on():
            self.at(self.now + self.rng.uniform(0, 0.001), take_prompt)

        for number in range(threads):
            self.at(self.now + number * START, take_prompt)
        return self.run()

    def map(self, prompts, concurrency=16):
        """Calls of low priority, which start when a pool would start them."""
        prompts, running, next_start = iter(range(prompts)), set(), self.now

        def look_for_room():
            nonlocal next_start
            next_start = max(next_start, self.now) + START
            self.at(next_start, start)

        def start():
            has_room = seats.has_free and len(running) < most_running(concurrency)
            if has_room and (prompt := next(prompts, None)) is not None:
                running.add(prompt)
                seat, then = Seat(seats, prompt), partial(end, prompt)
                _SeatedCall(self, self._client, prompt, seat, low=True, then=then).begin()
                look_for_room()

        def end(prompt):
            running.remove(prompt)
            seats.give_up(prompt)

        seats = Seats(concurrency, look_for_room)
        look_for_room()
        return self.run()

    def site(self, rate, seconds, total_timeout):
        """Calls that begin at random times, however the earlier ones are faring."""
        client, time = self._client.with_options(total_timeout=total_timeout), self.now
        for prompt in range(round(rate * seconds)):
            time += self.rng.expovariate(rate)
            self.at(time, _Call(self, client, prompt).begin)
        return self.run()

    def one_way(self):
        return self.trip * self.rng.uniform(0.25, 1)

    def _serve(self, now, call):
        latency = self.latency * self.rng.lognormvariate(-(self.spread**2) / 2, self.spread)
        trip = now - call.sent[-1].at + self.one_way()
        if (wait := self.limit(now, latency, call.prompt)) is None:
            return Answer(trip + min(latency, 1), trip + latency)
        self.refusals += 1
        hint = math.ceil(wait) if self.hints else None
        return refusal(llmretry.RateLimited, trip, status=429, retry_after=hint)


class _Call(Call):
    """Its requests take time to reach the server, so one can overtake another."""

    def __init__(self, world, client, prompt, **options):
        super().__init__(world, client, **options)
        self.prompt = prompt

    def _send(self, sent):
        self.world.at(sent.at + self.world.one_way(), partial(super()._send, sent))


class _SeatedCall(_Call):
    """It takes its seat and gives it up as the runner does."""

    def __init__(self, world, client, prompt, seat, **options):
        super().__init__(world, client, prompt, **options)
        self._seat = seat

    def _advance(self):
        world, routing, (route,) = self.world, self.routing, self.routing.routes
        if self.seconds is not None:
            return
        needs_seat = not routing.running and world.now >= route.ready_at
        if needs_seat and not self._seat.take(lambda: world.at(world.now, self._advance)):
            return
        super()._advance()
        is_aside = route.limited_at and (not route.is_at_gate or route.gate.is_set_aside)
        if is_aside and not routing.running and self.seconds is None:
            self._seat.give_up()
