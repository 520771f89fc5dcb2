"""Client CPU of llmretry beside each protocol's official SDK, and beside an earlier llmretry."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from . import checkouts, report, results
from .answers import Answer
from .callers import PROMPT, SIDES, caller
from .measure import ROOT, check, cpu_of, isolate, python
from .results import duration, rounded
from .server import serving

STREAMS = 100
CALLS = 200
_HEADING = f"{'Client CPU':37}{'llmretry':>9}{'SDK':>10}{'SDK / llmretry':>25}{'Target':>12}"
_ROUNDS = "from tests.bench.speed import rounds_on_request; rounds_on_request()"
_COLD = (
    "import sys; from tests.bench.callers import PROMPT, caller;"
    "print(end=caller(*sys.argv[1:]).complete(PROMPT))"
)


def iterated(client, answer):
    check("".join(client.pieces(PROMPT)), answer.text)


def completed(client, answer):
    check(client.complete(PROMPT), answer.text)


def in_a_row(client, answer, call=completed):
    for _ in range(CALLS):
        call(client, answer)


def side_by_side(client, answer):
    together = threading.Barrier(STREAMS)

    def read(_):
        together.wait()
        iterated(client, answer)

    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(read, range(STREAMS)))


def warm(work):
    """Do `work` with one client, which lasts for all the rounds."""

    @contextmanager
    def prepare(side, protocol, url, answer):
        with closing(caller(side, protocol, url)) as client:
            yield partial(work, client, answer)

    return prepare


@contextmanager
def cold(side, protocol, url, answer):
    yield lambda: check(python("-c", _COLD, side, protocol, url), answer.text)


class Workload(NamedTuple):
    title: str
    prepare: Callable
    answer: Answer
    unit: str
    #: How many of the unit one round does.
    count: int
    #: The SDK's cost over ours.
    target: float = 1


SHORT, STATED, BURST = Answer(5), Answer(5, states_limits=True), Answer(8000)
PACED, SLOW = Answer(600, gap=0.001), Answer(75, gap=0.02)
WORKLOADS = {
    "burst": Workload("8,000 tokens at once", warm(iterated), BURST, "token", BURST.size, 4),
    "short": Workload("Short calls in a row", warm(in_a_row), SHORT, "call", CALLS, 3),
    "limits": Workload("The same, limits stated", warm(in_a_row), STATED, "call", CALLS, 3),
    "complete": Workload("1 ms apart, complete()", warm(completed), PACED, "token", PACED.size, 2),
    "iterate": Workload("1 ms apart, iterated", warm(iterated), PACED, "token", PACED.size, 1.5),
    "streams": Workload(
        "100 streams, 50 tokens/s", warm(side_by_side), SLOW, "token", STREAMS * SLOW.size, 2
    ),
    "cold": Workload("Cold start to first answer", cold, SHORT, "start", 1, 3),
}


@contextmanager
def here(workload, side, protocol, url):
    """Yields a function that does one round in this process, and returns the CPU for one unit."""
    with workload.prepare(side, protocol, url, workload.answer) as work:
        yield lambda: cpu_of(work) / workload.count


@contextmanager
def apart(checkout, name, side, protocol, url):
    """The same in a process of its own, which imports llmretry from `checkout`."""
    with checkouts.python_in(checkout, "-c", _ROUNDS, name, side, protocol, url) as child:

        def one_round():
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())

        yield one_round


def rounds_on_request():
    name, *where = sys.argv[1:]
    with here(WORKLOADS[name], *where) as one_round:
        for _ in sys.stdin:
            print(one_round(), flush=True)


def in_turns(sides, rounds):
    """Each side's CPU seconds for one unit, round by round, after a round of warm-up."""
    with ExitStack() as stack:
        turns = [(name, stack.enter_context(side)) for name, side in sides.items()]
        spent = {name: [] for name in sides}
        for number in range(rounds + 1):
            for name, one_round in reversed(turns) if number % 2 else turns:
                spent[name].append(one_round())
    return {name: seconds[1:] for name, seconds in spent.items()}


def costs(server, workload, protocol, sides, rounds):
    url = server.url(protocol, workload.answer)
    return in_turns({side: here(workload, side, protocol, url) for side in sides}, rounds)


def compare(server, name, protocol, rounds, earlier):
    workload = WORKLOADS[name]
    url = server.url(protocol, workload.answer)
    sides = {side: apart(ROOT, name, side, protocol, url) for side in SIDES}
    if earlier:
        sides["earlier"] = apart(earlier, name, "llmretry", protocol, url)
    spent = in_turns(sides, rounds)

    def over_ours(side):
        return [theirs / ours for ours, theirs in zip(spent["llmretry"], spent[side], strict=True)]

    return {
        "workload": name,
        "title": workload.title,
        "protocol": protocol,
        "unit": workload.unit,
        **{side: rounded(median(spent[side])) for side in SIDES},
        "ratio": rounded(median(over_ours("sdk"))),
        "ratios": [rounded(ratio) for ratio in over_ours("sdk")],
        "target": workload.target,
        "earlier": earlier and rounded(median(over_ours("earlier"))),
    }


def line(row):
    spread = f"({min(row['ratios']):.1f} to {max(row['ratios']):.1f})"
    earlier = f"{row['earlier']:21.2f}" if row["earlier"] else ""
    return (
        f"{row['title']:27}{row['protocol']:10}{duration(row['llmretry']):>9}"
        f"{duration(row['sdk']):>10} a {row['unit']:6}{row['ratio']:6.2f} {spread:15}"
        f"{row['target']:<4g}{'met' if row['ratio'] >= row['target'] else 'MISSED':6}{earlier}"
    )


def main():
    parser = results.parser_for(__doc__, WORKLOADS)
    parser.add_argument("-r", "--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--only", choices=SIDES, help="run one side alone, to profile it")
    parser.add_argument("--against", metavar="PATH_OR_REVISION", help="also measure that llmretry")
    arguments = results.parse(parser, WORKLOADS)
    if arguments.rounds < 1 or (arguments.only and (arguments.save or arguments.against)):
        parser.error(
            "it takes at least one round, and --only goes with neither --save nor --against"
        )
    cells = [(name, protocol) for name in arguments.names for protocol in arguments.protocol]
    isolate()
    with serving() as server, ExitStack() as stack:
        if side := arguments.only:
            for name, protocol in cells:
                spent = costs(server, WORKLOADS[name], protocol, [side], arguments.rounds)[side]
                print(f"{name:10}{protocol:10}{duration(median(spent))} a {WORKLOADS[name].unit}")
            return
        earlier = arguments.against and stack.enter_context(checkouts.copy_of(arguments.against))
        version = earlier and checkouts.version_in(earlier)
        print(_HEADING + (f"{version + ' / llmretry':>22}" if earlier else ""))
        rows = []
        for name, protocol in cells:
            rows.append(compare(server, name, protocol, arguments.rounds, earlier))
            print(line(rows[-1]), flush=True)
    if arguments.save:
        against = {"speed-against": report.earlier_table(rows, version)} if earlier else {}
        results.save(speed=report.speed_table(rows), **against)


if __name__ == "__main__":
    main()
