"""Random sequences of edits, settings and runs, checked against a ledger of what was bought."""

import random
from collections import Counter
from itertools import count

import pytest

import llmretry
from llmretry.testing import Finish, Status

from .jobs import rows

FINE, INVALID, LONG = [*"abcdef"], ["invalid 1", "invalid 2"], ["long 1", "long 2"]


class Shop:
    """Sells numbered answers, and remembers who bought what."""

    def __init__(self):
        self.numbers, self.sold, self.times_bought = count(), {}, Counter()

    def __call__(self, request):
        system, prompt = request.json["messages"][0]["content"], request.prompt
        cap = request.json["max_tokens"]
        is_cut = prompt in LONG and cap < 99
        text = f"no {next(self.numbers)}" if prompt in INVALID else f"[{next(self.numbers)}]"
        self.sold[text] = system, prompt
        self.times_bought[system, prompt, cap if is_cut or prompt in INVALID else None] += 1
        return [text, Finish("length" if is_cut else "stop")]


def edited(prompts, rng):
    absent = [prompt for prompt in FINE + INVALID + LONG if prompt not in prompts]
    prompts = prompts.copy()
    match rng.choice(["add", "add", "drop", "shuffle", "cut", "same"]):
        case "add" if absent:
            prompts.insert(rng.randint(0, len(prompts)), rng.choice(absent))
        case "drop" if len(prompts) > 1:
            prompts.remove(rng.choice(prompts))
        case "shuffle":
            rng.shuffle(prompts)
        case "cut":
            del prompts[rng.randint(1, len(prompts)) :]
    return prompts


def stored(path):
    return rows(path) if path.exists() else []


@pytest.mark.parametrize("ids", ["none", "own", "row numbers"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 30))]
)
def test_nothing_is_lost_or_bought_twice(job, ids, seed):
    rng, shop = random.Random(seed), Shop()
    prompts = rng.sample(FINE + INVALID + LONG, 10)
    for step in range(25):
        prompts = edited(prompts, rng) if step else prompts
        names = {"none": [None] * len(prompts), "own": prompts, "row numbers": range(len(prompts))}
        day = rng.randrange(2)
        pairs = zip(names[ids], prompts, strict=True)
        job.write(
            *({"id": name, "prompt": prompt, "asked": prompt, "day": day} for name, prompt in pairs)
        )
        options = {"system": rng.choice("xxy"), "max_tokens": rng.choice([9, 9, 99])}
        trouble = rng.choice([None, None, None, "limit", "outage", "bad key", "typo"])
        job.scripts = {"*": shop}
        if trouble in ("outage", "bad key"):
            job.scripts[rng.choice(prompts)] = Status(503 if trouble == "outage" else 401)
        before = len(shop.sold)
        try:
            job.run(
                model="typo" if trouble == "typo" else "scripted",
                limit=rng.randrange(3) if trouble == "limit" or not step else None,
                output=list[int],
                concurrency=1,
                **options,
            )
            report = job.report
        except llmretry.ProviderError as error:
            report = error.report

        assert (report.usage.input_tokens or 0) == 10 * (len(shop.sold) - before)
        assert [what for what, times in shop.times_bought.items() if times > 1] == []
        assert job.paid_for() == sorted(shop.sold)
        job.answers()  # which checks that no id is there twice
        assert all(shop.sold[row["text"]][1] == row["asked"] for row in stored(job.output))
        if step and not trouble:
            current = {
                row["asked"]
                for row in stored(job.output)
                if (shop.sold[row["text"]][0], row["day"]) == (options["system"], day)
            }
            assert current >= set(prompts) - set(INVALID)
            assert (report.remaining, report.failed) == (0, len(set(prompts) & set(INVALID)))
