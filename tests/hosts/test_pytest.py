"""The example of a user's own tests, run by a pytest that has none of our settings."""

import os
from xml.etree import ElementTree

from .processes import EXAMPLES, run_python


def test_they_pass_and_a_stall_takes_no_time(tmp_path):
    report = tmp_path / "report.xml"
    run_python(
        *("-m", "pytest", EXAMPLES / "test_my_app.py", f"--junitxml={report}"),
        *("-c", os.devnull, "-p", "no:cacheprovider"),
        environment={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    cases = ElementTree.parse(report).iter("testcase")
    seconds = {case.get("name"): float(case.get("time")) for case in cases}
    assert len(seconds) == 3
    assert seconds["test_a_stall_keeps_the_text_so_far"] < 0.3
