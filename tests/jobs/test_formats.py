"""What users have stored resumes whole, and what a run writes can be read."""

import json
import shutil
from typing import Literal

import pydantic
import pytest

from llmretry.testing import Finish, Status

from .jobs import STORED, rows


class Label(pydantic.BaseModel):
    label: Literal["bug", "praise"]
    note: str | None = None


TYPED = {"output": Label, "reasoning": True, "system": "Label it", "extra_body": {"user": "me"}}


def stored(job, source, output):
    shutil.copy(STORED / source, job.source)
    shutil.copy(STORED / output, job.output)
    return job.output.read_bytes()


@pytest.mark.parametrize("max_tokens", [9, 500, None])
def test_format_1_resumes_whatever_the_token_limit_is_now(job, max_tokens):
    stored(job, "batch-in.jsonl", "batch-out-1.jsonl")
    for _ in range(2):
        assert job.run(max_tokens=max_tokens, temperature=0) == []
        assert (len(job.answers()), len(job.paid_for())) == (4, 4)


def test_format_1_with_a_type_and_reasoning_resumes(job):
    stored(job, "batch-typed-in.jsonl", "batch-typed-out-1.jsonl")
    assert job.run(max_tokens=300, **TYPED) == []
    assert (len(job.answers()), job.report.skipped) == (3, 3)


def test_format_1_is_upgraded_when_it_gains_an_answer(job):
    stored(job, "batch-typed-in.jsonl", "batch-typed-out-1.jsonl")
    job.source.write_text(job.source.read_text() + '{"id": "new", "prompt": "d"}\n')
    job.scripts["d"] = '{"label": "praise"}'
    assert job.run(max_tokens=300, **TYPED) == ["d"]
    first, second, third, new = rows(job.output)
    assert list(first) == [*new, "input_parsed", "input_text"]
    assert (first["parsed"], first["input_parsed"]) == ({"label": "bug", "note": None}, "mine")
    assert (second["max_tokens"], second["input_max_tokens"], third["score"]) == (300, 5, None)
    assert job.run(max_tokens=300, **TYPED) == []
    assert not job.superseded.exists()


def test_a_cut_answer_of_format_1_is_redone_alone(job):
    before = stored(job, "batch-in.jsonl", "batch-out-1.jsonl")
    job.output.write_bytes(before.replace(b'"stop"', b'"length"', 1))
    assert job.run(max_tokens=9, temperature=0) == []
    assert job.run(max_tokens=99, temperature=0) == ["é"]


def test_answers_that_format_1_set_aside_come_back(job):
    stored(job, "batch-in.jsonl", "batch-out-1.jsonl")
    job.output.rename(job.superseded)
    assert (job.run(max_tokens=9, temperature=0), len(job.answers())) == ([], 4)


def test_a_failures_file_of_format_1_is_read(job):
    job.write("a", "b")
    old = {"format_version": 1, "id": "a", "error": "Timeout", "message": "", "transient": True}
    job.failed.write_text(json.dumps(old) + "\n")
    assert (job.run(limit=1), len(rows(job.failed))) == (["b"], 1)


def test_format_2_resumes(job):
    stored(job, "batch-in.jsonl", "batch-out-2.jsonl")
    shutil.copy(STORED / "batch-out-2.failed.jsonl", job.failed)
    assert job.run(output=Label, max_tokens=9, temperature=0, seed=1, top_p=0.5, stop="END") == []
    assert (len(job.answers()), job.report.skipped, job.report.held) == (3, 3, 1)


@pytest.mark.parametrize(
    ("output", "text", "parsed"),
    [
        (list[Label], '[{"label": "bug"}]', [{"label": "bug", "note": None}]),
        (Literal["bug", "praise"], '"bug"', "bug"),
        ({"type": "object", "required": ["n"]}, '{"n": 0}', {"n": 0}),
    ],
)
def test_parsed_holds_the_typed_answer(job, output, text, parsed):
    job.write("a")
    job.scripts["a"] = text
    job.run(output=output)
    assert rows(job.output)[0]["parsed"] == parsed


def test_a_row_has_the_usage_of_all_its_attempts(job):
    job.write("a")
    job.scripts = {"a": "not JSON", "*": '{"label": "bug"}'}
    job.run(output=Label, reask=1)
    assert rows(job.output)[0]["usage"]["input_tokens"] == job.report.usage.input_tokens == 20


def test_pandas_reads_the_output_and_the_failures_as_they_are(job):
    pandas = pytest.importorskip("pandas")
    odd = {"nan": float("nan"), "huge": 10**30, "half": "\ud800", "emoji": "😀"}
    job.write({"id": "a", "prompt": "a", **odd}, "b", "c")
    job.scripts = {"b": ["cut", Finish("length")], "c": Status(400)}
    job.run(concurrency=1)
    frame = pandas.read_json(job.output, lines=True)
    assert (list(frame.text), frame.emoji[0], frame.answered_at.dtype.kind) == (
        ["to a", "cut"],
        "😀",
        "M",
    )
    assert list(pandas.read_json(job.failed, lines=True).id) == ["c"]
    before = job.output.read_bytes()
    assert (job.run(), job.output.read_bytes()) == (["c"], before)


def test_format_3_resumes_unchanged_without_its_journal(job):
    before = stored(job, "batch-in.jsonl", "batch-out-3.jsonl")
    shutil.copy(STORED / "batch-out-3.failed.jsonl", job.failed)
    assert job.run(output=Label, max_tokens=9) == []
    assert (job.output.read_bytes(), job.report.skipped, job.report.held) == (before, 3, 1)


def test_journal_1_alone_gives_both_files_and_the_answers_of_earlier_settings(job):
    shutil.copy(STORED / "batch-in.jsonl", job.source)
    shutil.copy(STORED / "batch-journal-1.sqlite", job.journal)
    assert job.run(output=Label, max_tokens=9) == []
    assert job.output.read_bytes() == (STORED / "batch-out-3.jsonl").read_bytes()
    assert job.failed.read_bytes() == (STORED / "batch-out-3.failed.jsonl").read_bytes()
    assert (job.run(output=Label, max_tokens=9, system="Earlier"), job.report.skipped) == ([], 3)
