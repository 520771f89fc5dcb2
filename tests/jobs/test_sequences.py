"""Random sequences of edits, settings, kills and runs, checked against a ledger of purchases."""

import random
from collections import Counter
from itertools import count

import pytest
from pydantic import RootModel

import llmretry
from llmretry._jobs.stored import files, journal
from llmretry.testing import Finish, Status

from .jobs import rows

FINE, INVALID, LONG = [*"abcdef"], ["invalid 1", "invalid 2"], ["long 1", "long 2"]
TROUBLES = ["limit", "budget", "outage", "bad key", "typo", "kill", "kill", "dry run"]


class Shop:
    """Sells numbered answers, and remembers what each was for."""

    def __init__(self):
        self.numbers, self.sold, self.times_bought = count(), {}, Counter()

    def __call__(self, request):
        system, user = (message["content"] for message in request.json["messages"])
        prompt, scan = user[0]["text"].removesuffix(" 1"), user[1]["image_url"]["url"]
        cap = request.json["max_tokens"]
        is_cut = prompt in LONG and cap < 99
        text = f"no {next(self.numbers)}" if prompt in INVALID else f"[{next(self.numbers)}]"
        self.sold[text] = system, prompt, scan
        self.times_bought[system, prompt, scan, cap if is_cut or prompt in INVALID else None] += 1
        return [text, Finish("length" if is_cut else "stop")]


def edited(prompts, rng):
    """A fine prompt may be there twice."""
    absent = [p for p in FINE + INVALID + LONG if prompts.count(p) < 1 + (p in FINE)]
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


def photograph_each_write(patch, job, photographs):
    """Copy the job's files before each write, as a kill at that moment would leave them."""

    def photographing(write):
        def call(*arguments, **options):
            paths = [path for path in job.output.parent.glob("out.*") if "-shm" not in path.name]
            photographs.append(({path: path.read_bytes() for path in paths}, len(job.shop.sold)))
            return write(*arguments, **options)

        return call

    for owner, name in (files, "append"), (files, "replace"), (journal.Journal, "commit"):
        patch.setattr(owner, name, photographing(getattr(owner, name)))


@pytest.mark.parametrize("ids", ["none", "own", "renamed", "row numbers"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 30))]
)
def test_nothing_is_lost_misplaced_or_bought_twice(job, ids, seed, tmp_path, monkeypatch):
    rng, shop = random.Random(seed), Shop()
    job.shop, lost, scan = shop, Counter(), tmp_path / "scan.png"
    prompts = rng.sample(FINE + INVALID + LONG, 10)
    for step in range(25):
        prompts = edited(prompts, rng) if step else prompts
        own = [f"{prompt} #{prompts[:at].count(prompt)}" for at, prompt in enumerate(prompts)]
        names = {"none": [None] * len(own), "own": own, "row numbers": range(len(own))}
        names["renamed"] = [f"{step // 3} {name}" for name in own]
        extra = rng.choice([{}, {"day": 1}, {"day": 2}]) | {"n": rng.choice([1, 1.0])}
        lines = [
            {"id": name, "asked": prompt, "scan": scan.name, **extra}
            for name, prompt in zip(names[ids], prompts, strict=True)
        ]
        job.write(*lines)
        scan.write_bytes(b"\x89PNG" + rng.choice([b"a", b"a", b"a", b"b"]))
        options = {"system": rng.choice("xxy"), "max_tokens": rng.choice([9, 9, 99])}
        trouble = rng.choice([None] * 8 + TROUBLES) if step else "limit"
        job.scripts = {"*": shop}
        if trouble in ("outage", "bad key"):
            job.scripts[f"{rng.choice(prompts)} 1"] = Status(503 if trouble == "outage" else 401)
        if rng.random() < 0.1:
            job.output.unlink(missing_ok=True)
        before, output_before, photographs = len(shop.sold), stored(job.output), []
        with monkeypatch.context() as patch:
            if trouble == "kill":
                photograph_each_write(patch, job, photographs)
            try:
                job.run(
                    model="typo" if trouble == "typo" else "scripted",
                    template="{asked} {n}",
                    attach="scan",
                    limit=rng.randrange(3) if trouble == "limit" else None,
                    token_budget=rng.randrange(4000) if trouble == "budget" else None,
                    dry_run=trouble == "dry run",
                    output=type(rng.choice(["Old", "New"]), (RootModel[list[int]],), {}),
                    concurrency=1,
                    **options,
                )
                report = job.report
            except llmretry.ProviderError as error:
                report = error.report
        if trouble != "dry run":
            assert (report.usage.input_tokens or 0) == 10 * (len(shop.sold) - before)
        if trouble in ("typo", "dry run"):
            assert (stored(job.output), len(shop.sold)) == (output_before, before)
        if trouble == "kill":
            contents, sold_by_then = rng.choice(photographs)
            for path in tmp_path.glob("out.*"):
                path.unlink()
            for path, data in contents.items():
                path.write_bytes(data)
            forgotten = set(shop.sold) - set(job.paid_for())
            assert len(forgotten & set(list(shop.sold)[:sold_by_then])) <= 1  # the call in flight
            for text in forgotten:
                lost[shop.sold.pop(text)] += 1

        for what, times in shop.times_bought.items():
            assert times <= 1 + (what[1] in FINE) + lost[what[:3]]
        assert job.paid_for() == sorted(shop.sold)
        job.answers() if job.output.exists() else None  # which checks that no id is there twice
        assert all(shop.sold[row["text"]][1] == row["asked"] for row in stored(job.output))
        if not trouble:
            check_the_views(job, lines, shop, options["system"], llmretry.attach(scan))


def check_the_views(job, lines, shop, system, scan):
    wanted = [line for line in lines if line["asked"] not in INVALID]
    if not wanted:
        return
    ids = {line["id"] for line in lines}
    current = [row for row in rows(job.output) if None in ids or row["id"] in ids]
    assert {shop.sold[row["text"]][::2] for row in current} == {(system, scan["image_url"]["url"])}
    assert len({row["text"] for row in current}) == len(wanted)  # each has a sample of its own

    def data(row):
        return repr([row["id"] if None not in ids else None, row["asked"], row.get("day")])

    assert sorted(map(data, current)) == sorted(map(data, wanted))
    failed = len(lines) - len(wanted)
    assert (job.report.remaining, job.report.failed, len(stored(job.failed))) == (0, failed, failed)
