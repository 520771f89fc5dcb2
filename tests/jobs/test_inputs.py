"""Tables, templates and iterables as a batch's input."""

import json
import os
import random
from contextlib import suppress
from decimal import Decimal
from itertools import count

import pytest

import llmretry
from llmretry._jobs.inputs import limits
from llmretry._memory.pacer import Turn
from llmretry.testing import Status

from ..commands import run
from ..support import failure_of
from .jobs import STORED, rows

TEMPLATE = "Label: {body}"
CLEAN = 'id,body\n007,"a, b; {id}"\n8,"é\n""q"""\n'


def table(job, data, name="in.csv"):
    job.source = job.source.with_name(name)
    job.source.write_bytes(data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", CLEAN),
        ("IN.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("in.csv", CLEAN.replace("\n", "\r").rstrip()),
        ("in.csv", 'sep=;\nid;body\n007;"a, b; {id}"\n8;"é\n""q"""\n'),
        ("in.tsv", 'id\tbody\n007\ta, b; {id}\n8\t"é\n""q"""\n'),
        ("in.txt", "Tickets, by date\n\n,\n" + CLEAN + ",\n\n"),
        ("in.csv", "Body\n" + CLEAN),
        ("in.csv", "Tickets with their id, body\n" + CLEAN),
        ("in.csv", "Body,March\n\n" + CLEAN),
        ("in.csv", CLEAN.replace("id,body", " ID , Body ")),
        ("in.csv", 'id, body\n007, "a, b; {id}"\n8, "é\n""q"""\n'),
        ("in.csv", 'id,body,,\n007,"a, b; {id}",,\n8,"é\n""q"""\n'),
        ("in.csv", CLEAN.replace("\n8", "\n\ufeffid,body\n8")),
        ("in.jsonl", '{"ID": "007", "body": "a, b; {id}"}\n{"id": "8", "body": "é\\n\\"q\\""}'),
    ],
)
def test_a_table_as_people_save_it(job, name, text):
    table(job, text, name)
    assert job.run(template=TEMPLATE, concurrency=1) == ["Label: a, b; {id}", 'Label: é\n"q"']
    assert [(row["id"], *list(row.items())[13:]) for row in rows(job.output)] == [
        ("007", ("body", "a, b; {id}")),
        ("8", ("body", 'é\n"q"')),
    ]


def test_rows_that_leave_the_template_blank_are_pointed_out_and_not_sent(job):
    table(job, "id,title,body,hours\n1,,a,2\n2, ,,3\nTotal,,,5\n")
    flags = "--template", "Label: {title} {body}"
    warning = "blank in 2 of the rows, first on line 3"
    assert warning in job.command(*flags, "--dry-run")[0]
    said, code = job.command(*flags)
    assert (code, warning in said, len(job.answers())) == (0, True, 1)
    assert (job.run(template=flags[1]), job.report.blank) == ([], [3, 4])
    assert (job.report.remaining, job.report.stopped_by) == (0, None)


def test_a_dry_run_says_what_would_be_set_aside_and_changes_nothing(job):
    job.write("a", "b")
    job.run()
    before = job.output.read_bytes()
    assert "no longer match: 2" in job.command("--system", "new", "--dry-run")[0]
    assert (job.output.read_bytes(), job.superseded.exists()) == (before, False)
    assert len(job.provider.requests) == 2


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_named_with_the_way_to_convert_it(job, indent):
    job.source.write_text(json.dumps([{"prompt": "a"}], indent=indent))
    with pytest.raises(llmretry.ConfigError, match=r"line 1 .* an array.* jq -c"):
        job.run()


def test_a_wrong_schema_file_is_named(job, tmp_path):
    job.write("a")
    (schema := tmp_path / "label.json").write_text('{"type": "OBJECT"}')
    said, code = job.command("--schema", schema)
    assert (code, "label.json" in said, "$.type" in said) == (2, True, True)


@pytest.mark.parametrize(
    "option",
    [{"Max Tokens": 5}, {"maxTokens": 5}, {"Model": "m"}, {"reasoning": {"effort": "low"}}],
)
def test_an_option_is_refused_however_it_is_spelled(job, option):
    job.write({"messages": [{"role": "user", "content": "a"}], **option})
    assert f"its own {next(iter(option))!r}" in str(failure_of(job.run))


def test_an_empty_option_and_stored_reasoning_are_data(job):
    job.write({"prompt": "a", "max_tokens": "", "reasoning": {"steps": []}, "thinking": "Hm"})
    assert job.run() == ["a"]


def test_a_table_of_prompts_needs_no_template(job):
    table(job, "Prompt\nWell, then; so\n" + "x" * 200_000)
    assert job.run() == ["Well, then; so", "x" * 200_000]


def test_with_a_template_every_column_but_the_id_is_data(job):
    table(job, "Ticket Body,system,max_tokens,note,note\nHi,Windows,5,a,b\n")
    assert job.run(template='{{"say": "{ticket_body}"}}') == ['{"say": "Hi"}']
    assert len(job.provider.requests[0].json["messages"]) == 1
    assert list(rows(job.output)[0].items())[14:] == [
        *(("system", "Windows"), ("input_max_tokens", "5"), ("note", "a"), ("note.1", "b"))
    ]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("id,body\n1,ok\n2,é\n".encode("cp1252"), "line 3 is not UTF-8.*CSV UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PK\x03\x04\x14\0", "workbook.*Save the sheet"),
        ("Title\nid;text\n1;a\n", "line 2 has no column 'body', only 'id', 'text'"),
        ("id,body\n1,a,b\n", "line 2 has 3 cell.* where the header has 2"),
        ("id,body\n1,a\nb\n", "line 3 has 1 cell"),
        ('id,body\n1,"a\n2,b\n', "line 2 has a cell that opens a quote"),
        ("part,text\ndoor,a\nbody,b\nroof,c\n", "line 1 has no column 'body'.*header is line 3"),
        ("id,body\n1,a\0\n", "line 2 has a NUL"),
        ("body,body\na,b\n", "two columns called 'body'"),
        ("id,body\n1,a\n\n1,b\n", "line 4 has the duplicate id '1', first used on line 2"),
    ],
)
def test_a_wrong_table_gets_the_cause_and_the_fix(job, data, words):
    table(job, data)
    with pytest.raises(llmretry.ConfigError, match=words):
        job.run(template=TEMPLATE)
    assert (job.provider.requests, job.output.exists()) == ([], False)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("prompt.txt", "--template-file"),
        ('{body} as {"a": 1}', "write {{"),
        ("{body} }", "write {{"),
    ],
)
def test_a_wrong_template_is_explained(job, template, words):
    table(job, CLEAN)
    assert words in str(failure_of(job.run, template=template))


def test_the_whole_job_from_the_command_line(job, tmp_path):
    table(job, CLEAN)
    (tmp_path / "t.txt").write_bytes(b"\xef\xbb\xbfLabel:\r\n{body}\r\n")
    (tmp_path / "s.json").write_bytes(b'\xef\xbb\xbf{"enum": ["bug"]}')
    flags = "--template-file", tmp_path / "t.txt", "--schema", tmp_path / "s.json"
    before = {*tmp_path.iterdir()}
    said, code = job.command(*flags, "--dry-run", "--seed", "3", "--stop", "END", "--hedge")
    request, _, words = said.rpartition("llmretry:")
    assert json.loads(request)["messages"][-1]["content"] == "Label:\na, b; {id}"
    assert (json.loads(request)["seed"], json.loads(request)["stop"]) == (3, ["END"])
    assert (code, "Would send 2 of 2" in words) == (0, True)
    assert (job.provider.requests, {*tmp_path.iterdir()}) == ([], before)
    job.scripts["*"] = '"bug"'
    assert job.command(*flags) == ("", 0)
    assert [row["parsed"] for row in rows(job.output)] == ["bug", "bug"]
    assert "Would send 0 of 2" in job.command(*flags, "--dry-run")[0]


def test_flex_asks_for_the_tier_and_keeps_the_answers(job):
    job.write("a")
    client = llmretry.Client("openai:m", base_url=job.provider.url, api_key="key")
    with client:
        assert llmretry.run_batch(client, job.source, job.output, flex=True).answered == 1
        assert llmretry.run_batch(client, job.source, job.output).skipped == 1
    assert job.provider.requests[0].json["service_tier"] == "flex"


@pytest.mark.parametrize(("flex", "window", "refusals"), [(True, 900, 0), (False, 60, 1)])
def test_flex_waits_for_its_queue_and_no_capacity_is_not_a_rate(
    job, monkeypatch, flex, window, refusals
):
    job.write("a", "b")
    job.scripts["a"] = Status(429, retry_after=30)
    events, heard = [], []
    monkeypatch.setattr(Turn, "refused", lambda *arguments, **_: heard.append(arguments))
    options = {"base_url": job.provider.url, "api_key": "key", "on_event": events.append}
    with llmretry.Client("openai:m", max_retries=0, **options) as client:
        report = llmretry.run_batch(client, job.source, job.output, flex=flex, concurrency=1)
    assert (events[0].timeout, len(heard), report.answered) == (window, refusals, 1)


def test_the_command_names_a_fallback_without_flex_once(job):
    job.write("a", "b")
    flags = ["-m", "openai:m", "--base-url", job.provider.url, "--fallback", "anthropic:spare"]
    env = os.environ | {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k"}
    env["ANTHROPIC_BASE_URL"] = job.provider.url
    code, _, said = run("batch", job.source, job.output, *flags, "--flex", env=env)
    assert (code, said.count("Skipping the fallback spare")) == (0, 1)


def test_flex_is_refused_where_there_is_no_such_tier(job):
    job.write("a")
    said, code = job.command("--flex")
    assert (code, "no flex tier" in said, job.provider.requests) == (2, True, [])


@pytest.mark.parametrize("name", ["model", "max_tokens", "response_format", "temperature"])
def test_a_line_with_options_of_its_own_is_refused(job, name):
    job.write("a", {"messages": [{"role": "user", "content": "b"}], name: 1})
    with pytest.raises(llmretry.ConfigError, match=f"line 2 has its own '{name}'.*rename it"):
        job.run()
    assert not job.provider.requests


def test_the_records_of_a_data_frame(job):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "id": [1, None],
            "body": ["a", "b"],
            "at": pandas.to_datetime(["2026-01-02", None]),
            "n": pandas.array([3, None], dtype="Int64"),
            "price": [Decimal("1.10"), pandas.NA],
            "vector": [pandas.Series([1.0, None]).to_numpy(), None],
            "band": pandas.cut([1, 2], [0, 5]),
        }
    )
    options = {"source": frame.to_dict("records"), "template": "{body}|{at}|{n}", "concurrency": 1}
    assert job.run(**options) == ["a|2026-01-02T00:00:00|3", "b||"]
    first, second = rows(job.output)
    assert (first["id"], first["price"], first["vector"], first["band"]) == (
        1,
        "1.10",
        [1, None],
        "(0, 5]",
    )
    assert {second[name] for name in ("at", "n", "price")} == {None}
    assert job.run(**options) == []
    client = job.provider.client()
    assert job.run(**options | {"source": frame}) == []
    assert "one column" in str(failure_of(client.map, frame))
    assert next(client.map(frame["body"][:1])).text == "to a"


@pytest.mark.parametrize(
    ("row", "words"),
    [("b", "is of type str"), ({"text": "b"}, "no field 'body'"), ({"body": object()}, "no form")],
)
def test_a_wrong_row_of_an_iterable_is_named(job, row, words):
    with pytest.raises(llmretry.ConfigError, match=f"row 2 .*{words}"):
        job.run(source=iter([{"body": "a"}, row]), template=TEMPLATE)


@pytest.mark.parametrize("way", ["cancel", "max_time"])
def test_a_run_can_be_stopped_while_its_input_is_checked(job, way):
    token = llmretry.CancelToken()

    def endless():
        for number in count():
            if number == 100 and way == "cancel":
                token.cancel()
            yield {"id": number, "prompt": "a"}

    assert (
        job.run(source=endless(), cancel=token, max_time=0.05 if way == "max_time" else None) == []
    )
    assert (job.report.stopped_by, job.report.remaining > 0, job.output.exists()) == (
        way,
        True,
        False,
    )


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_the_command_says_that_the_time_ran_out_while_checking(job, flags):
    table(job, "prompt\n" + "a\n" * 500_000)
    said, code = job.command("--max-time", "0.05", *flags)
    assert (code, "while the files were being checked" in said) == (75, True)


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_the_limits_are_enforced(job, monkeypatch, name):
    head, line = ("prompt\n", "%s\n") if name == "in.csv" else ("", '{"prompt": "%s"}\n')
    monkeypatch.setattr(limits, "MOST_ROWS", 3)
    monkeypatch.setattr(limits, "LARGEST_ROW", 100)
    table(job, head + line % "a" * 4, name)
    assert "Split it" in str(failure_of(job.run))
    table(job, head + line % ("a" * 101), name)
    assert "the most that a row may be" in str(failure_of(job.run))
    table(job, head + (line % "a" + "\n") * 3, name)
    assert len(job.run()) == 3
    with job.source.open("wb") as file:
        file.truncate(limits.LARGEST_FILE + 1)
    assert "larger than 8 GB" in str(failure_of(job.run))


def mangled(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 9])] = rng.choice(
            [b"", b"\xff", *(bytes([c]) for c in b'",;\t\r\n\0{}[\\ 1')]
        )
    return bytes(data)


def reshaped(rng, data):
    lines = [json.loads(line) for line in data.splitlines()]
    row = rng.choice(lines)
    odd = [
        None,
        True,
        1,
        1.5,
        1e999,
        10**400,
        "",
        "length",
        "\ud800",
        [],
        [{}],
        {"output_tokens": "x"},
    ]
    for _ in range(2):
        row[rng.choice([*row, "error", "id", "system", "max_tokens"])] = rng.choice(odd)
    row.pop(rng.choice([*row, *[None] * 20]), None)
    return "\n".join(map(json.dumps, lines)).encode()


def test_damaged_files_are_read_or_refused_and_never_crash(job):
    rng, client = random.Random(0), job.provider.client()
    samples = {
        job.source: "batch-in.jsonl",
        job.output: "batch-out-2.jsonl",
        job.failed: "batch-out-2.failed.jsonl",
        job.superseded: "batch-out-1.jsonl",
    }
    accepted = 0
    for _ in range(150):
        victim = rng.choice([*samples])
        job.journal.unlink(missing_ok=True)
        for path, name in samples.items():
            data = (STORED / name).read_bytes()
            path.write_bytes(rng.choice([mangled, reshaped])(rng, data) if path == victim else data)
        with suppress(llmretry.ConfigError):
            llmretry.run_batch(client, job.source, job.output, limit=0, max_tokens=9, temperature=0)
            accepted += 1
    for _ in range(300):
        table(job, mangled(rng, CLEAN.encode()))
        with suppress(llmretry.ConfigError):
            llmretry.run_batch(
                client, job.source, job.output.with_name("new"), template=TEMPLATE, limit=0
            )
            accepted += 1
    assert 100 < accepted < 400
