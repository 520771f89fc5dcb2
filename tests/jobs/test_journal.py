"""The output is today's input joined to the journal: nothing stale, foreign or bought twice."""

import json
import os
import pickle
import shutil
import sqlite3
from contextlib import closing
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, create_model

import llmretry
from llmretry._jobs.inputs import limits
from llmretry.testing import Stall, Status

from ..support import PATIENCE, failure_of
from .jobs import STORED, rows


def below(most):
    def check(number):
        if number >= most:
            raise ValueError("too high")
        return number

    return Annotated[int, AfterValidator(check)]


def test_a_row_that_takes_over_an_answer_brings_its_own_fields(job):
    job.write({"id": 0, "prompt": "a", "email": "ann@example.com", "tier": "gold"})
    job.run()
    job.write({"id": 0, "prompt": "new"}, {"id": 1, "prompt": "a", "tier": "free"})
    assert (job.run(), job.report.superseded) == (["new"], 0)
    assert {row["id"]: row.get("tier") for row in rows(job.output)} == {0: None, 1: "free"}
    assert b"ann@" not in job.output.read_bytes() + job.journal.read_bytes()


@pytest.mark.parametrize("others", [[], ["b"]])
def test_an_edited_row_loses_its_old_answer_even_if_the_run_fails(job, others):
    job.write({"id": "a", "prompt": "old"}, *others)
    job.run()
    job.write({"id": "a", "prompt": "new"}, *others)
    job.scripts["new"] = Status(401)
    failure_of(job.run)
    assert list(job.answers()) == others


def test_stored_results_are_judged_by_todays_validator(job):
    job.write(*"123")
    job.scripts["*"] = lambda request: request.prompt
    job.run(output=below(9))
    assert (job.run(output=below(3)), sorted(job.answers())) == (["3"], ["1", "2"])
    assert (job.run(output=below(3)), job.report.held) == ([], 1)
    job.write(*"1234")
    assert job.run(output=below(3)) == ["4"]
    doubled = Annotated[int, AfterValidator(lambda number: 2 * number)]
    assert (job.run(output=doubled), job.failed.exists()) == ([], False)
    assert sorted(row["parsed"] for row in rows(job.output)) == [2, 4, 6, 8]


def test_a_garbled_stream_holds_no_row(job):
    job.write("a")
    job.scripts["a"] = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\ndata: {"cho\n\n'
    job.run()
    job.scripts = {}
    assert (job.report.failed, job.run()) == (1, ["a"])


def test_a_fallbacks_invalid_answer_holds_no_row(job):
    job.write("a")
    options = {"output": int, "client": {"fallbacks": ["spare"]}}
    job.scripts["a"] = lambda request: "no" if request.json["model"] == "spare" else Status(503)
    job.run(**options)
    job.scripts["a"] = "1"
    assert (job.report.failed, job.run(**options), job.answers()) == (1, ["a"], {"a": "1"})


def typed(outer, inner, choice, field="kind"):
    kind = Enum(choice, {"bug": "bug"})
    return create_model(outer, parts=(list[create_model(inner, **{field: (kind, ...)})], ...))


def test_the_names_of_classes_are_not_part_of_a_request(job):
    job.write("a")
    job.scripts["a"] = '{"parts": []}'
    assert job.run(output=typed("A", "B", "C")) == ["a"]
    assert job.run(output=typed("Z", "Y", "X")) == []
    assert job.run(output=typed("Z", "Y", "X", field="title")) == ["a"]
    job.scripts["a"] = '"bug"'
    assert [job.run(output=Enum(name, {"bug": "bug"})) for name in "AB"] == [["a"], []]


def test_new_ids_cost_nothing_and_equal_rows_keep_their_own_samples(job):
    turns = count()
    job.scripts["same"] = lambda _: str(next(turns))
    job.write(*({"id": name, "prompt": "same"} for name in "ab"))
    job.run()
    before = job.answers()
    job.write(*({"id": name, "prompt": "same"} for name in "xy"))
    assert job.run() == []
    job.write(*({"id": name, "prompt": "same"} for name in "zyx"))
    renamed = job.answers()
    assert (job.run(), job.answers()) == (["same"], renamed | {"z": "2"})
    assert (renamed.items() > before.items(), {renamed["x"], renamed["y"]}) == (True, {"0", "1"})


def test_a_whole_number_is_the_same_prompt_as_a_float(job):
    assert job.run(source=[{"n": 1}], template="{n}") == ["1"]
    assert job.run(source=[{"n": 1.0}, {"n": 1.5}], template="{n}") == ["1.5"]


def test_a_float_in_a_template_of_format_2_is_not_bought_again(job):
    job.run(source=[{"id": 1, "n": "1.0"}], template="{n}")
    [line] = rows(job.output)
    job.output.write_text(json.dumps(line | {"format_version": 2}) + "\n")
    job.journal.unlink()
    assert job.run(source=[{"id": 1, "n": 1.0}], template="{n}") == []


def test_an_old_output_is_taken_in_under_wrong_settings_and_survives_a_new_class_name(job):
    from .test_formats import Label

    class Renamed(Label):
        pass

    shutil.copy(STORED / "batch-in.jsonl", job.source)
    shutil.copy(STORED / "batch-out-2.jsonl", job.output)
    job.scripts["*"] = '{"label": "bug"}'
    job.run(output=Label, limit=1)
    options = {"max_tokens": 9, "temperature": 0, "seed": 1, "top_p": 0.5, "stop": "END"}
    assert [job.run(output=kind, **options) for kind in (Label, Renamed)] == [["c"], []]


def test_a_mistyped_model_buys_nothing_from_a_fallback(job):
    job.write(*"abc")
    client = {"fallbacks": ["spare"]}
    job.run(client=client)
    before = job.output.read_bytes()
    job.run(model="typo", client=client)
    assert "spare" not in {request.json["model"] for request in job.provider.requests}
    assert job.output.read_bytes() == before
    job.scripts["c"] = lambda request: "Hi" if request.json["model"] == "spare" else Status(503)
    job.run(model="better", client=client, concurrency=1)
    assert [row["model"] for row in rows(job.output)] == ["better", "better", "spare"]


@pytest.mark.parametrize("outage", [Status(503), Status(429), [Stall()]])
def test_a_new_model_that_is_down_at_the_start_leaves_its_rows_to_the_fallback(job, outage):
    job.write(*"abcdef")
    job.run()
    job.scripts["*"] = lambda request: "Hi" if request.json["model"] == "spare" else outage
    client = job.provider.client(model="better", fallbacks=["spare"], start_timeout=1)
    report = llmretry.run_batch(client, job.source, job.output, max_time=PATIENCE)
    assert (report.answered, [row["model"] for row in rows(job.output)]) == (6, ["spare"] * 6)


def test_a_mistyped_model_buys_nothing_from_a_fallback_for_new_rows_or_rows_without_ids(job):
    client = {"fallbacks": ["spare"]}
    job.run(source=[{"prompt": "a"}])
    job.run(model="typo", client=client, source=[{"prompt": "b"}, {"prompt": "a"}], limit=1)
    job.run(model="typo", client=client, source=[{"prompt": "a", "day": 2}])
    assert "spare" not in {request.json["model"] for request in job.provider.requests}


class Ticket(BaseModel):
    label: Literal["bug", "praise"]
    key: UUID = Field(default_factory=uuid4)


def corrected(job, change):
    [line] = rows(job.output)
    line = line | change(line)
    job.output.write_text(json.dumps(line) + "\n")
    return line


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda line: {},
        lambda line: {"parsed": line["parsed"] | {"label": "praise"}},
        lambda line: {"parsed": line["parsed"] | {"label": "spam"}},
        lambda line: {"parsed": line["parsed"] | {"checked_by": "support"}},
        lambda line: {"text": '{"label": "praise"}'},
        lambda line: {"text": "It is a bug"},
    ],
)
def test_a_typed_answer_stays_as_the_user_left_it(job, change, has_journal):
    job.write("a")
    job.scripts["*"] = '{"label": "bug"}'
    job.run(output=Ticket)
    line = corrected(job, change)
    if not has_journal:
        job.journal.unlink()
    for day in 1, 2:
        job.write({"id": "a", "prompt": "a", "day": day})
        assert (job.run(output=Ticket), rows(job.output)) == ([], [line | {"day": day}])


def test_a_correction_follows_its_row_can_be_undone_and_is_no_second_sample(job):
    job.write("a")
    job.run()
    for text in "mine", "to a", "mine":
        corrected(job, lambda _, text=text: {"text": text})
        assert (job.run(), job.answers()) == ([], {"a": text})
    corrected(job, lambda _: {"text": "last"})
    job.write({"id": "a", "prompt": "b"}, *({"id": name, "prompt": "a"} for name in "xy"))
    assert (job.run(), sorted(job.answers().values())) == (["a", "b"], ["last", "to a", "to b"])


@pytest.mark.parametrize("name", ["é", 'say "hi", twice', "back\\slash", -1, ""])
def test_a_rerun_leaves_the_output_alone_whatever_the_ids_and_fields(job, name):
    job.write({"id": name, "prompt": "a", "meta": {"n": 1, "fingerprint": "mine"}}, "b")
    job.run()
    before = job.output.stat().st_ino
    assert (job.run(), job.output.stat().st_ino, job.paid_for()) == ([], before, ["to a", "to b"])


def test_the_report_counts_the_answers_that_came_back_from_the_journal(job):
    job.write(*"ab")
    restored = [(job.run(system=system), job.report.restored)[1] for system in "xyxxy"]
    assert restored == [0, 0, 2, 0, 2]
    job.output.unlink()
    assert "2 answers came back from the journal" in job.command("--system", "x")[0]


def test_a_deleted_output_comes_back_and_a_corrected_one_is_kept(job):
    job.write(*"ab")
    job.scripts["*"] = '"bug"'
    schema = {"type": "string"}
    job.run(output=schema)
    before = job.output.read_bytes()
    job.output.unlink()
    assert (job.run(output=schema), job.output.read_bytes()) == ([], before)
    job.output.write_bytes(before.replace(b'"parsed": "bug"', b'"parsed": "praise"', 1))
    for _ in range(2):
        assert job.run(output=schema) == []
        assert sorted(row["parsed"] for row in rows(job.output)) == ["bug", "praise"]


def test_the_output_of_another_machine_can_be_added_though_an_answer_looks_the_same(job):
    job.scripts["*"] = "bug"
    job.write("a")
    job.run()
    [theirs] = rows(job.output)
    for path in job.output, job.journal:
        path.unlink()
    job.write("b")
    job.run()
    theirs["answered_at"] = rows(job.output)[0]["answered_at"]
    job.output.write_text(job.output.read_text() + json.dumps(theirs) + "\n")
    job.write("a", "b")
    assert (job.run(), job.paid_for()) == ([], ["bug", "bug"])


def test_chosen_rows_are_bought_again_even_if_that_takes_two_runs(job):
    turns = count()
    job.scripts["*"] = lambda _: str(next(turns))
    job.write(*({"id": number, "prompt": prompt} for number, prompt in enumerate("abc")))
    job.run(concurrency=1)
    assert "'9', which the input does not have" in str(failure_of(job.run, redo=[0, 9]))
    assert "list of ids" in str(failure_of(job.run, redo="0"))
    assert (job.run(redo=[0], dry_run=True), job.run(redo=True)) == ([], [])
    assert (job.run(redo=[0, 2.0], limit=1), job.run()) == (["a"], ["c"])
    assert job.command("--redo-id", "1") == ("", 0)
    assert (job.run(), job.answers()) == ([], {0: "3", 1: "5", 2: "4"})


def numbered(size, edited=0):
    return [{"id": n, "prompt": f"{'new' if n < edited else 'old'} {n}"} for n in range(size)]


def test_a_large_rebuy_has_to_be_asked_for(job):
    job.run(source=numbered(120))
    before = job.output.read_bytes()
    for change, cause in [
        ({"system": "New"}, "the system prompt changed"),
        ({"model": "typo"}, "from 'scripted' to 'typo'"),
        ({"template": "Say {prompt}"}, "template changed"),
        ({"source": numbered(120, edited=101)}, "101 of the 120 .* their prompts changed"),
    ]:
        with pytest.raises(llmretry.ConfigError, match=f"{cause}.* tokens.*redo=True"):
            job.run(**{"source": numbered(120)} | change)
    assert (len(job.provider.requests), job.output.read_bytes()) == (120, before)
    job.write(*numbered(120))
    assert "--redo" in job.command("--seed", "1", "--dry-run")[0]
    assert len(job.run(seed=1, limit=5)) == 5
    assert job.command("--seed", "1")[1] == 2
    assert job.command("--seed", "1", "--redo")[1] == 0


def test_editing_every_row_of_an_input_without_ids_is_a_large_rebuy(job):
    def lines(words, start=0):
        return [{"prompt": f"{words} {n}"} for n in range(start, start + 110)]

    job.run(source=lines("Label"))
    assert "their prompts changed" in str(failure_of(job.run, source=lines("Classify")))
    assert len(job.run(source=lines("Label", start=105))) == 105


def test_new_rows_and_a_small_share_of_edits_are_no_large_rebuy(job):
    job.run(source=numbered(110))
    assert len(job.run(source=numbered(110, edited=100))) == 100
    shifted = [{"prompt": f"top {n}"} for n in range(294)] + numbered(110, edited=100)
    shifted = [row | {"id": number} for number, row in enumerate(shifted)]
    assert (len(job.run(source=shifted)), job.report.superseded) == (294, 0)
    for row in shifted[:101]:
        row["prompt"] += "!"
    assert len(job.run(source=shifted)) == 101


@pytest.mark.parametrize("start", [b"", b'{"format_version": 3, "id": "'])
def test_an_output_with_no_line_ends_is_refused_unread(job, monkeypatch, start):
    monkeypatch.setattr(limits, "LARGEST_ROW", 1 << 20)
    job.write("a")
    job.output.write_bytes(start)
    os.truncate(job.output, 3 << 30 if os.name == "posix" else 20 << 20)
    assert "so long" in str(failure_of(job.run))
    assert not job.journal.exists()
    job.output.unlink()


@pytest.mark.parametrize(
    ("statement", "words"),
    [("PRAGMA user_version = 2", "later llmretry"), ("PRAGMA application_id = 1", "untouched")],
)
def test_a_journal_that_is_not_for_this_release_is_refused(job, statement, words):
    job.write("a")
    job.run()
    with closing(sqlite3.connect(job.journal)) as journal:
        journal.execute(statement)
    assert words in str(failure_of(job.run))


@pytest.mark.posix
def test_no_file_is_replaced_or_deleted_while_it_is_open(job, monkeypatch):
    """Windows allows neither."""
    if not Path("/proc/self/fd").is_dir():
        pytest.skip("needs a list of the open files")

    def checking(function):
        def call(*paths, **options):
            held = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
            assert held.isdisjoint(map(str, paths))
            return function(*paths, **options)

        return call

    for name in "replace", "unlink":
        monkeypatch.setattr(os, name, checking(getattr(os, name)))
    job.scripts["c"] = Status(400)
    for prompts, system in ("abc", "old"), ("bc", "new"), ("b", "old"):
        job.write(*prompts)
        job.run(system=system)
    assert sorted(job.answers()) == ["a", "b"]


def test_a_report_pickles(job):
    job.write("a")
    job.run()
    assert pickle.loads(pickle.dumps(job.report)) == job.report
