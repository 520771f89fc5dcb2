"""The benchmarks work, and llmretry is right on every fault case. Nothing here is timed."""

import shutil
from importlib.util import find_spec

import pytest

from .bench import PROTOCOLS, cases, faults, trial
from .bench.cases import ANSWER, RAISE, RECOVER, Result, Right
from .bench.contenders import CONTENDERS
from .bench.measure import ROOT, in_a_new_process, python

CELLS = cases.cells()


def needs_the_sdks():
    if not all(map(find_spec, ("openai", "anthropic", "google", "google.genai"))):
        pytest.skip("the official SDKs are not installed")


@pytest.fixture(scope="module", params=["llmretry", "SDK on llmretry"])
def verdicts(request):
    """Most of a case is waiting, so they run together."""
    if request.param == "llmretry":
        return trial.run(CONTENDERS["llmretry"], CELLS, concurrency=48)
    needs_the_sdks()
    return in_a_new_process(faults.verdicts_of, request.param, list(cases.GROUPS), PROTOCOLS)


@pytest.mark.parametrize(
    "place", range(len(CELLS)), ids=[f"{cell.case.name}, {cell.protocol}" for cell in CELLS]
)
def test_llmretry_is_right(verdicts, place):
    assert verdicts[place].is_right, verdicts[place]


@pytest.mark.parametrize(
    ("right", "got", "arrivals", "outcome"),
    [
        (RECOVER, Result("half"), [0], "wrong"),
        (RAISE, Result(), [0], "wrong"),
        (RECOVER, OSError(), [0], "raised"),
        (ANSWER, ANSWER.result, [0, 1], "resent"),
        (RAISE, OSError(), [0, 1], "resent"),
        (Right(Result("Hi"), most_requests=2, least_wait=2), Result("Hi"), [0, 1], "resent"),
    ],
)
def test_the_judge_sees_each_kind_of_miss(right, got, arrivals, outcome):
    verdict = trial.judge(right, got, arrivals)
    assert (verdict.outcome, verdict.is_right) == (outcome, False)


def test_a_round_of_the_speed_benchmark_runs():
    needs_the_sdks()
    _, *rows = python("-m", "tests.bench.speed", "short", "--rounds", "1").splitlines()
    assert len(rows) == 4


@pytest.mark.parametrize("workload", ["short", "cold"])
def test_the_speed_benchmark_measures_the_checkout_that_it_is_given(tmp_path, workload):
    needs_the_sdks()
    package = shutil.copytree(ROOT / "llmretry", tmp_path / "llmretry")
    with (package / "__init__.py").open("a") as file:
        file.write(
            "__version__, _complete = '0.0.1', Client.complete\n"
            "def complete(*arguments):\n"
            f"    open({str(tmp_path / 'was called')!r}, 'w').close()\n"
            "    return _complete(*arguments)\n"
            "Client.complete = complete\n"
        )
    options = "--rounds", "1", "-p", "chat", "--against", str(tmp_path)
    heading, row = python("-m", "tests.bench.speed", workload, *options).splitlines()
    assert heading.endswith("0.0.1 / llmretry") and float(row.split()[-1]) > 0
    assert (tmp_path / "was called").exists()
