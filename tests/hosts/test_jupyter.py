"""A notebook's cells, in a real kernel."""

import threading

import pytest

from llmretry.testing import Hang, Pause, Status
from tests.support import PATIENCE

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")


class Cell:
    """A running cell, and the output that it has shown so far."""

    def __init__(self, channels, code):
        self._channels, self._id = channels, channels.execute(code)
        self.stdout = self.stderr = ""
        self.value = self.error = None
        self.finished = False

    def read_until(self, condition):
        while not condition():
            message = self._channels.get_iopub_msg(timeout=PATIENCE)
            if message["parent_header"].get("msg_id") != self._id:
                continue
            match message["content"]:
                case {"name": "stdout", "text": text}:
                    self.stdout += text
                case {"name": "stderr", "text": text}:
                    self.stderr += text
                case {"data": {"text/plain": value}}:
                    self.value = value
                case {"ename": name}:
                    self.error = name
                case {"execution_state": "idle"}:
                    self.finished = True

    def finish(self):
        self.read_until(lambda: self.finished)
        return self


class Notebook:
    def __init__(self, kernel, channels):
        self._channels = channels
        self.interrupt = kernel.interrupt_kernel

    def run(self, code):
        return Cell(self._channels, code)

    def connect(self, provider):
        cell = self.run(
            "import llmretry\n"
            f"client = llmretry.Client('m', protocol='chat', base_url={provider.url!r},"
            " backoff_initial=0.01)"
        )
        assert cell.finish().error is None


@pytest.fixture(scope="module")
def notebook():
    # With no installed kernels to choose from, it starts one of this interpreter.
    specs = jupyter_client.kernelspec.KernelSpecManager(kernel_dirs=[])
    kernel = jupyter_client.KernelManager(kernel_spec_manager=specs, ip="127.0.0.1")
    kernel.start_kernel()
    channels = kernel.client()
    try:
        channels.start_channels()
        channels.wait_for_ready(timeout=3 * PATIENCE)
        yield Notebook(kernel, channels)
    finally:
        channels.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_tokens_show_as_they_come(notebook, serve):
    seen = threading.Event()
    notebook.connect(serve(["Two ", Pause(seen), "tokens"]))
    cell = notebook.run("for text in client.stream('Hi').text(): print(text, end='')")
    cell.read_until(lambda: cell.stdout == "Two ")
    seen.set()
    assert (cell.finish().stdout, cell.stderr, cell.error) == ("Two tokens", "", None)


def test_a_retry_is_one_warning(notebook, serve):
    notebook.connect(serve(Status(503), "Hello"))
    cell = notebook.run("client.complete('Hi')").finish()
    [warning] = cell.stderr.splitlines()
    assert "provider error, retry 1/5" in warning
    assert cell.value.startswith("<Reply 'Hello'")


def test_progress_is_one_live_line_in_place_of_the_warning(notebook, serve):
    seen = threading.Event()
    notebook.connect(serve(Status(503), [Pause(seen), "Hello"]))
    cell = notebook.run("print(client.with_options(progress=True).complete('Hi'))")
    cell.read_until(lambda: "waiting for model 1s / 60s (retry 1/5)" in cell.stderr)
    seen.set()
    assert cell.finish().stdout == "Hello\n"
    assert cell.stderr.count("provider error, retry 1/5") == 1
    assert "\n" not in cell.stderr
    assert overprinted(cell.stderr).isspace()


@pytest.mark.parametrize("call", ["client.complete('Hi')", "s = client.stream('Hi'); s.result()"])
def test_an_interrupt_hangs_up_and_the_next_call_works(notebook, serve, call):
    provider = serve(Hang(), "Hello")
    notebook.connect(provider)
    notebook.run("client = client.with_options(progress=True)").finish()
    cell = notebook.run(call)
    cell.read_until(lambda: "waiting for model" in cell.stderr)
    notebook.interrupt()
    assert cell.finish().error == "KeyboardInterrupt"
    assert provider.requests[0].hung_up.wait(PATIENCE)
    assert notebook.run("client.complete('Again').text").finish().value == "'Hello'"


def overprinted(output):
    """What is left of a line after each carriage return has gone back to its start."""
    line = ""
    for part in output.split("\r"):
        line = part + line[len(part) :]
    return line
