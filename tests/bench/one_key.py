"""Many processes on one key, through llmretry, the OpenAI SDK and LiteLLM's Router. Linux only."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llmretry
from llmretry.testing import Hang, Pause, ScriptedProvider, Status

from ..memory.quotas import Quota, Refilling, prompt_size
from ..memory.redis_server import RedisServer
from ..support import chunk, sse
from . import results
from .models import Model, failures, for_seconds, timed
from .processes import FORK, outcome, side_by_side, start, wait_for_the_others
from .routers import ROUTERS, llmretry_client, prepare_to_fork

LIBRARIES = "llmretry", "SDK", "Router"
#: How long work goes on, and how long an answer takes.
SECONDS, ANSWER = 45, 0.3
TOKENS, OUTPUT = 400_000, 500


class Provider(ScriptedProvider):
    """It keeps to a `Quota`. A prompt's first word says who sent it."""

    def __init__(self, tells="openai", **buckets):
        buckets = buckets or {"tokens": Refilling(TOKENS)}
        self.quota = Quota(tells, **{"requests": Refilling(1000), **buckets})
        self._lock, self.began = threading.Lock(), time.monotonic()
        super().__init__(self._script)

    def now(self):
        return time.monotonic() - self.began

    def admit(self, tokens, who):
        with self._lock:
            return self.quota.admit(self.now(), tokens, who)

    def _script(self, request):
        tokens = len(request.prompt) // 4
        is_accepted, hint, headers = self.admit(tokens, request.prompt.partition(" ")[0])
        if not is_accepted:
            return Status(429, headers=headers, retry_after=hint)
        time.sleep(ANSWER)
        with self._lock:
            self.quota.charge_output(self.now(), OUTPUT)
        usage = {"prompt_tokens": tokens, "completion_tokens": OUTPUT}
        body = sse(chunk("Hi"), chunk(finish="stop") | {"usage": usage}, "[DONE]")
        return Status(200, body, headers | {"Content-Type": "text/event-stream"})

    def refused(self, who):
        return f"{self.quota.refused[who] / self.quota.requests[who]:.1%} refused"

    def used(self):
        """Of what the limit that binds had allowed by the last request."""
        name, bucket = list(self.quota.buckets.items())[-1]
        accepted = self.quota.requests.total() - self.quota.refused.total()
        spent = {"tokens": self.quota.tokens.total(), "output-tokens": accepted * OUTPUT}
        allowed = bucket.first_level + bucket.size * bucket.at / bucket.window
        return f"{spent.get(name, accepted) / allowed:.0%} of the limit"


def prompt_of(who, tokens):
    return f"{who} " + "the " * tokens


def mixed(who, seed):
    rng = random.Random(seed)
    return lambda: prompt_of(who, prompt_size(rng))


class Crew:
    """Processes that call one provider. They get ready first, and then start with its clock."""

    def __init__(self, name, server, redis=None):
        self._make, self._server = partial(ROUTERS[name], [server.url], redis=redis), server
        self._ready, self._go, self._count = FORK.Semaphore(0), FORK.Event(), 0
        # A process's first call is slow, so it makes that one elsewhere.
        self._warm_up = partial(ROUTERS[name], [Model("elsewhere", lambda: 0).url])

    def add(self, prompt, gap=0, delay=0):
        """One more process, which makes one call after another. Returns its pipe."""

        def work(ask):
            time.sleep(delay)
            return list(for_seconds(lambda: ask(prompt()), SECONDS - delay, gap))

        return self.add_process(self._make, work)

    def add_process(self, get_ready, work):
        def run():
            self._warm_up()()
            tool = get_ready()
            self._ready.release()
            self._go.wait()
            return work(tool)

        self._count += 1
        return start(run)

    def go(self):
        for _ in range(self._count):
            self._ready.acquire()
        wait_for_the_others()
        self._server.began = time.monotonic()
        self._go.set()


def mapper(name, url, threads):
    """A function that sends many prompts, and says of each whether it was answered."""
    if name == "llmretry":
        client = llmretry_client([url])
        return lambda prompts: [type(r) is llmretry.Reply for r in client.map(prompts, threads)]
    ask, lock = ROUTERS[name]([url]), threading.Lock()

    def take(prompts):
        with lock:
            return next(prompts, None)

    def run(prompts):
        mine = iter(partial(take, prompts), None)
        return [timed(partial(ask, prompt)).by is not None for prompt in mine]

    def send(prompts):
        with ThreadPoolExecutor(threads) as pool:
            return [each for done in pool.map(run, [prompts] * threads) for each in done]

    return send


def calls_of(pipes):
    return [call for pipe in pipes for call in outcome(pipe)]


def failed(calls):
    return f"{failures(calls)} of {len(calls)} failed"


def workers(name, count=8, shared=True, stranger=0, provider=Provider):
    """The workers start over two seconds. A `stranger` spends that share of the tokens."""
    with RedisServer() as redis:
        crew = Crew(name, server := provider(), redis.url if shared else None)
        pipes = [crew.add(mixed("worker", n), delay=2 * n / count) for n in range(count)]
        crew.go()
        rng = random.Random(0)
        while stranger and server.now() < SECONDS:
            server.admit(tokens := prompt_size(rng), "stranger")
            time.sleep(tokens * 60 / (stranger * TOKENS))
        calls = calls_of(pipes)
    return f"{server.refused('worker')}, {failed(calls)}, {server.used()}"


def job_beside_site(name):
    server = Provider()

    def run_job(send):
        prompt, end = mixed("job", 0), time.monotonic() + SECONDS
        return send(iter(lambda: prompt() if time.monotonic() < end else None, None))

    rng, crew = random.Random(1), Crew(name, server)
    site = crew.add(lambda: prompt_of("site", prompt_size(rng) // 4), gap=0.7, delay=10)
    job = crew.add_process(partial(mapper, name, server.url, 16), run_job)
    crew.go()
    rows, calls = outcome(job), outcome(site)
    return (
        f"Job: {server.refused('job')}, {rows.count(False)} of {len(rows)} failed. "
        f"Site: {server.quota.refused['site']} refused in {len(calls)} calls, "
        f"longest {max(call.seconds for call in calls):.1f} s"
    )


def large_among_small(name):
    with RedisServer() as redis:
        crew = Crew(name, Provider(tokens=Refilling(TOKENS // 2)), redis.url)
        small = [crew.add(partial(prompt_of, "small", 2000)) for _ in range(6)]
        pipes = [crew.add(partial(prompt_of, "large", 20_000), gap=1, delay=20) for _ in range(2)]
        crew.go()
        large = calls_of(pipes)
        calls_of(small)
    return f"{failed(large)}, longest {max(call.seconds for call in large):.0f} s"


def stray(name):
    """A call begins each 0.4 s, and the tenth request is asked to wait for 20 s."""
    answer = [Pause(0.05), "Hi"]
    server = ScriptedProvider(*[answer] * 9, Status(429, retry_after=20), answer)
    ask = ROUTERS[name]([server.url], 10, 10)
    wait_for_the_others()
    with ThreadPoolExecutor(100) as pool:
        futures = [time.sleep(0.4) or pool.submit(timed, ask) for _ in range(100)]
    calls = [future.result() for future in futures]
    return f"{failed(calls)}, {sum(call.seconds > 2 for call in calls)} waited"


def neighbours(name):
    """Prompts 100 to 104 of 405 are always asked to wait for 20 s. It ends after 25 s."""
    times = []

    def script(request):
        if 100 <= int(request.prompt) < 105:
            return Status(429, retry_after=20)
        times.append(time.monotonic() - began)
        return [Pause(ANSWER), "Hi"]

    send = mapper(name, ScriptedProvider(script).url, 8)
    wait_for_the_others()
    began = time.monotonic()
    threading.Thread(target=send, args=[map(str, range(405))], daemon=True).start()
    while len(times) < 400 and time.monotonic() < began + 25:
        time.sleep(0.1)
    return f"{len(times)} of 400 others sent in {max(times, default=25):.0f} s"


def known_hang(name):
    """One process has met the hang. Then 16 more start, and each makes one call."""
    primary, fallback = Model("primary", lambda: 0, Hang), Model("fallback", lambda: 0)
    with RedisServer() as redis:

        def call():
            return timed(ROUTERS[name]([primary.url, fallback.url], 2, redis=redis.url))

        outcome(start(call))
        calls = [outcome(pipe) for pipe in [time.sleep(0.5) or start(call) for _ in range(16)]]
    return f"{sum(call.seconds for call in calls):.1f} s in all, {failed(calls)}"


_LITTLE = "2% refused, none failed, 90% of the limit"
#: Each row's title, what gives a library's cell, and the target.
SCENARIOS = {
    "workers": ("Eight workers", workers, _LITTLE),
    "job": ("A job beside a site, sharing only the key", job_beside_site, "1% refused; none"),
    "large": ("Large prompts among small ones", large_among_small, "none failed"),
    "stray": ("One stray 429 that asks for 20 s", stray, "only that call is held"),
    "neighbours": ("Five neighbouring prompts are always refused", neighbours, "all, in 15 s"),
    "apart": ("Eight workers that share only the key", partial(workers, shared=False), _LITTLE),
    "stranger": ("A stranger spends half of the key", partial(workers, stranger=0.5), _LITTLE),
    "output": (
        "A limit on output tokens",
        partial(
            workers, provider=lambda: Provider("anthropic", output_tokens=Refilling(100 * OUTPUT))
        ),
        _LITTLE,
    ),
    "daily": (
        "20,000 requests a day, with 100 left",
        partial(workers, provider=lambda: Provider(requests=Refilling(20_000, 86_400, 100))),
        _LITTLE,
    ),
    "many": ("64 workers", partial(workers, count=64), _LITTLE),
    "hang": ("16 processes start during a known hang", known_hang, "under 1 s"),
}
# These start so many processes that they would slow the others.
_ALONE = "many", "hang"
# How many of the other rows a library can run at once on two cores. The Router needs more CPU.
_AT_ONCE = {"Router": 3}


def main():
    parser = results.parser_for(__doc__, SCENARIOS, protocols=False)
    parser.add_argument("--only", choices=LIBRARIES, help="run one library alone")
    arguments = results.parse(parser, SCENARIOS)
    if arguments.only and arguments.save:
        parser.error("--save needs every library")
    names = [arguments.only] if arguments.only else LIBRARIES
    prepare_to_fork(names)
    cells, together = {}, [key for key in arguments.names if key not in _ALONE]
    for name in names:
        size = _AT_ONCE.get(name, len(SCENARIOS))
        groups = [together[start : start + size] for start in range(0, len(together), size)]
        for keys in *groups, *([key] for key in arguments.names if key in _ALONE):
            works = [partial(SCENARIOS[key][1], name) for key in keys]
            for key, cell in zip(keys, side_by_side(works, len(works)), strict=True):
                cells[key, name] = cell
                print(f"{SCENARIOS[key][0]} (target: {SCENARIOS[key][2]})\n  {name:12}{cell}")
    rows = [["Work", *names]]
    rows += [[SCENARIOS[key][0], *(cells[key, name] for name in names)] for key in arguments.names]
    if arguments.save:
        results.save(one_key=rows)


if __name__ == "__main__":
    main()
