"""What a large CSV costs to start, stop and rerun: ``python -m tests.jobs.million [ROWS]``."""

import csv
import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from llmretry._jobs.inputs import checked as inputs
from llmretry._jobs.inputs import limits
from llmretry._jobs.settings import Settings

from .jobs import Job

BODY = (
    "The app crashes, every time that I open ticket {}. Please look at it soon, as we depend on it."
)


def measure(job, name, *flags, stop_after=None):
    sent = len(job.provider.requests)
    with job.start("--template", "Label this: {body}", *flags) as process:
        if stop_after:
            time.sleep(stop_after)
            process.terminate()
        began = time.monotonic()
        _, status, usage = os.wait4(process.pid, 0)
    print(
        f"{name}: exit {os.waitstatus_to_exitcode(status)} after {time.monotonic() - began:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB, "
        f"{len(job.provider.requests) - sent} requests"
    )


def fill_output(job):
    """Give every row a copy of a real answer, which is far quicker than asking for each."""
    settings = Settings(job.provider.client()._models, {})
    answer = json.loads(job.output.read_text().splitlines()[0])
    with job.source.open() as source, job.output.open("w") as output:
        for row in csv.DictReader(source):
            line = inputs.InputRow(row["id"], f"Label this: {row['body']}", None, None, {}, (), 0)
            print(
                json.dumps(answer | row | {"fingerprint": settings.fingerprint(line)}), file=output
            )


def measure_refusals(job):
    with job.source.open("w") as file:
        file.write("id,body\n")
        file.writelines(f"{n},a\n" for n in range(limits.MOST_ROWS + 1))
    measure(job, "too many rows")
    with job.source.open("w") as file:
        file.write("id,body\n1,")
        file.writelines("a" * 1024 for _ in range(limits.LARGEST_ROW // 1024))
    measure(job, "too large a row")
    os.truncate(job.source, limits.LARGEST_FILE + 1)
    measure(job, "too large a file")


def main(size):
    with TemporaryDirectory() as folder, (job := Job(Path(folder))).provider:
        job.source, job.scripts["*"] = job.source.with_suffix(".csv"), "bug"
        with job.source.open("w") as file:
            file.write("id,customer,body\n")
            file.writelines(f'{n:07},Customer {n % 977},"{BODY.format(n)}"\n' for n in range(size))
        measure(job, "five rows", "--limit", "5")
        measure(job, "SIGTERM while checking", stop_after=size / 300_000)
        fill_output(job)
        job.journal.unlink()
        measure(job, "an output without its journal")
        measure(job, "rerun")
        measure(job, "another system prompt", "--system", "new", "--limit", "1")
        measure(job, "the first one again")
        measure(job, "a rebuy that is refused", "--system", "other")
        measure_refusals(job)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
