"""Running part of a test in a forked child."""

import os

import pytest


def forks(test):
    """Marks a test that forks."""
    return pytest.mark.posix(pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")(test))


def in_child(work):
    """Fork, and return a function that waits for the child and says whether `work` held."""
    if pid := os.fork():
        return lambda: os.waitpid(pid, 0)[1] == 0
    try:
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)
