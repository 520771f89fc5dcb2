"""Time and memory of a job through a Batch API: ``python -m tests.bench.batches [ROWS ...]``.

The command line submits the job, and a second run collects it. Only those processes are measured.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ..jobs.batches.jobs import FORMS, BatchJob
from ..jobs.million import BODY

# A child starts with its parent's peak memory, so a small process stands between it and the server.
_MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def measure(job, expected_code):
    flags = "--template", "Label this: {body}", "--batch-api", "--no-wait"
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "llmretry"]
    code, seconds, memory = subprocess.check_output([*command, *job.arguments(*flags)]).split()
    assert int(code) == expected_code
    return f"{float(seconds):.1f} s of CPU, {float(memory):.0f} MB"


def main(size, protocol):
    with TemporaryDirectory() as folder, (job := BatchJob(Path(folder), protocol)).provider:
        job.source, job.scripts["*"] = job.source.with_suffix(".csv"), "bug"
        with job.source.open("w") as file:
            file.write("id,body\n")
            file.writelines(f'{n:07},"{BODY.format(n)}"\n' for n in range(size))
        submit, collect = measure(job, os.EX_TEMPFAIL), measure(job, 0)
        assert len(job.answers()) == len(job.batches.billed) == size
        print(f"{protocol}, {size} rows: submit {submit}; collect {collect}", flush=True)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (10_000, 100_000)):
        for protocol in FORMS:
            main(size, protocol)
