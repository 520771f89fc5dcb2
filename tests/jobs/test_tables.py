"""Data frames, spreadsheets and scans, in and out."""

import csv
import json
import tracemalloc

import pytest
from pydantic import BaseModel

import llmretry
from llmretry.testing import Status

from ..support import failure_of
from .jobs import rows

PNG = b"\x89PNG\r\n\x1a\n"


class Triage(BaseModel):
    label: str
    status: str


def content_of(request):
    return request.json["messages"][-1]["content"]


def test_a_data_frame_comes_back_in_order_with_its_answers(job):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {"body": ["a", "b", None, "d"], "status": [1, 2, 3, 4], "id": [7, 7, 7, 7]},
        index=pandas.Index(["T9", "T3", "Total", "T1"], name="Ticket No"),
    )
    job.scripts = {"a": '{"label": "bug", "status": "new"}', "b": Status(400)}
    job.run(source=frame, template="{body}", id_column="ticket_no", output=Triage, limit=2)
    result = job.report.to_frame()
    assert list(result) == [
        *("body", "input_status", "id", "label", "parsed_status", "status", "error")
    ]
    assert list(result.status) == ["answered", "failed", "blank", "not sent"]
    assert (result.label["T9"], "400" in result.error["T3"]) == ("bug", True)
    assert (result.index.equals(frame.index), result.input_status.dtype) == (True, "int64")
    [line] = rows(job.output)
    assert (line["id"], line["Ticket No"], line["input_id"]) == ("T9", "T9", 7)


def test_a_frame_with_a_repeated_index_or_no_rows_has_a_frame_too(job):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"prompt": ["a", "b"], 5: [1, 2]}, index=[0, 0])
    for part, texts in (frame, ["to a", "to b"]), (frame[:0], []):
        job.run(source=part)
        assert list(job.report.to_frame().text) == texts
    assert "two columns" in str(failure_of(job.run, source=frame[["prompt", "prompt"]]))


def test_rows_that_can_be_read_only_once_still_make_a_frame(job):
    pytest.importorskip("pandas")
    job.scripts["*"] = "[1]"
    job.run(source=({"prompt": prompt} for prompt in "ba"), output=list[int])
    frame = job.report.to_frame()
    assert (list(frame.prompt), list(frame.parsed)) == (["b", "a"], [[1], [1]])


def test_a_report_shows_no_answer_from_a_later_journal(job):
    pytest.importorskip("pandas")
    job.run(source=[{"prompt": "a"}])
    earlier = job.report
    for path in job.output, job.journal:
        path.unlink()
    job.run(source=[{"prompt": "b"}])
    assert "does not have this run's answers" in str(failure_of(earlier.to_frame))


def test_subtotals_may_share_an_id(job):
    table = [("1", "a"), ("Total", ""), ("2", "b"), ("Total", ""), ("2", " ")]
    sent = job.run(source=[{"id": name, "body": body} for name, body in table], template="{body}")
    assert (sent, job.report.blank, sorted(job.answers())) == (["a", "b"], [2, 4, 5], ["1", "2"])


def test_no_cell_of_a_table_runs_as_a_formula(job, tmp_path):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "-1.5", "é\n,"]
    job.write(*({"prompt": str(number), "=x": cell} for number, cell in enumerate(cells)))
    job.scripts = {str(number): cell for number, cell in enumerate(cells)}
    assert job.command("--table", tmp_path / "t.csv") == ("", 0)
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *table = csv.reader(file)
    safe = [f"'{cell}" for cell in cells[:6]] + cells[6:]
    assert header == ["prompt", "'=x", "text", "status", "error"]
    assert [row[1] for row in table] == [row[2] for row in table] == safe


def test_a_table_overwrites_no_other_file_of_the_job_and_outlasts_a_slip(job, tmp_path):
    job.write("a")
    for path in job.source, job.output, job.journal, tmp_path / "absent" / "t.csv":
        assert job.command("--table", path)[1] == 2
    job.command("--table", table := tmp_path / "t.csv")
    job.command("--table", table, "-m", "typo")
    assert "to a" in table.read_text("utf-8")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"), [("in.csv", "Nr;body\r\n1;é €\r\n"), ("in.jsonl", '{"nr": 1, "body": "é €"}')]
)
def test_a_file_in_another_encoding(job, encoding, name, text):
    (source := job.source.with_name(name)).write_bytes(text.encode(encoding))
    given = "cp1252" if encoding == "utf-8-sig" else encoding  # a BOM outranks it
    options = {"source": source, "template": "{body}", "id_column": "nr"}
    assert (job.run(encoding=given, **options), str(*job.answers())) == (["é €"], "1")
    assert "no encoding 'excel'" in str(failure_of(job.run, encoding="excel", **options))
    assert "has no" in str(failure_of(job.run, encoding=given, **options | {"id_column": "key"}))


def test_a_column_names_the_file_to_send(job, tmp_path):
    (folder := tmp_path / "inbox").mkdir()
    (folder / "a.png").write_bytes(PNG + b"a")
    (folder / "b.pdf").write_bytes(b"%PDF-1.7")
    (folder / "notes.txt").write_text("notes")
    (tmp_path / "private.png").write_bytes(PNG)
    names = ["a.png", "b.pdf", "notes.txt", "../private.png", ".", *(f"{n}.png" for n in range(30))]
    lines = "".join(f"{name},{name}\n" for name in names)
    (source := folder / "in.csv").write_text(f"id,Scan\n{lines}Total,\n")
    options = {"source": source, "template": "What is this?", "attach": "scan", "concurrency": 1}
    job.scripts["*"] = "A scan"
    job.run(**options)
    assert [[part["type"] for part in content_of(each)] for each in job.provider.requests] == [
        *(["text", "image_url"], ["text", "file"])
    ]
    assert (job.report.failed, len(job.report.blank), job.report.remaining) == (33, 1, 0)
    assert "notes.txt: not a PNG" in rows(job.failed)[0]["message"]
    assert job.run(**options) == []
    (folder / "a.png").write_bytes(PNG + b"changed")
    (folder / "0.png").write_bytes(PNG)
    assert (len(job.run(**options)), len(job.answers())) == (2, 3)


def test_a_file_that_changes_during_the_run_is_not_sent_under_its_old_hash(job, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(PNG + name.encode())
    job.write({"prompt": "a", "scan": "a"}, {"prompt": "b", "scan": "b"})
    job.scripts["*"] = lambda _: (tmp_path / "b").write_bytes(PNG) and "Hi"
    assert len(job.run(attach="scan", concurrency=1)) == 1
    assert (rows(job.failed)[0]["transient"], len(job.run(attach="scan"))) == (True, 1)


def test_memory_does_not_grow_with_the_number_of_files(job, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG + bytes(1 << 20))
    job.write(*({"prompt": str(number), "scan": "a.png"} for number in range(60)))
    tracemalloc.start()
    try:
        job.run(attach="scan", dry_run=True)
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()


def test_an_attached_part_in_a_template_is_sent_as_a_part_and_not_copied(job):
    part = llmretry.attach(PNG + bytes(3000))
    job.scripts["*"] = "A scan"
    job.run(source=[{"scan": part, "n": 1}], template="Page {n}: {scan} What is it?")
    before, after = ({"type": "text", "text": text} for text in ("Page 1: ", " What is it?"))
    assert content_of(job.provider.requests[0]) == [before, part, after]
    assert b"base64" not in job.output.read_bytes()


def test_one_jobs_output_is_the_next_ones_input(job, tmp_path):
    job.write({"id": 1, "body": "a"}, {"id": 2, "body": "b"})
    job.scripts = {"a": json.dumps({"label": "bug", "note": "!"}), "b": '{"label": "praise"}'}
    job.run(template="{body}", output={"type": "object"}, concurrency=1)
    job.source = job.output.rename(tmp_path / "labels.jsonl")
    job.output = tmp_path / "replies.jsonl"
    template = "{body} is {parsed.label}{parsed.note}"
    assert job.run(template=template) == ["a is bug!", "b is praise"]
    assert list(rows(job.output)[0])[13:] == ["input_text", "input_parsed", "body"]
    assert "'parsed.lable'" in str(failure_of(job.run, template="{parsed.lable}"))
