"""Real processes for the comparisons. Each is forked from one that has imported the libraries."""

import multiprocessing
import os
import signal
import socket
from contextlib import contextmanager
from multiprocessing.connection import wait

FORK = multiprocessing.get_context("fork")
_starting_line = None


def start(work):
    """Run `work` in a new process. Returns the end of a pipe, which `outcome` reads."""
    ours, theirs = FORK.Pipe(duplex=False)

    def run():
        theirs.send(work())
        os._exit(0)  # without waiting for the threads that a library has left running

    FORK.Process(target=run).start()
    theirs.close()
    return ours


def outcome(pipe):
    with pipe:
        return pipe.recv()


def side_by_side(works, at_once):
    """The result of each work, from a process of its own."""
    global _starting_line
    _starting_line = FORK.Barrier(len(works))
    results, running, waiting = {}, {}, list(enumerate(works))
    while waiting or running:
        while waiting and len(running) < at_once:
            place, work = waiting.pop(0)
            running[start(work)] = place
        for pipe in wait(running):
            place = running.pop(pipe)
            results[place] = outcome(pipe)
    return [results[place] for place in sorted(results)]


def wait_for_the_others():
    """For works that all run at once, so that none is measured while another is starting up."""
    _starting_line.wait(timeout=120)


@contextmanager
def gunicorn(make_ask, **settings):
    """Serve what `make_ask()` answers from sync workers, each with its own. Yields the URL."""
    from gunicorn.app.base import BaseApplication

    class Site(BaseApplication):
        def load_config(self):
            usual = {"bind": f"fd://{listener.fileno()}", "control_socket_disable": True}
            for name, value in (usual | settings).items():
                self.cfg.set(name, value)

        def load(self):
            ask = make_ask()

            def app(environ, start_response):
                text = ask() if environ["PATH_INFO"] == "/ask" else "Ready"
                start_response("200 OK", [("Content-Type", "text/plain")])
                return [text.encode()]

            return app

    def run():
        os.setpgid(0, 0)
        Site().run()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, master = f"http://127.0.0.1:{listener.getsockname()[1]}", FORK.Process(target=run)
        master.start()
    try:
        yield url
    finally:
        os.killpg(master.pid, signal.SIGKILL)
        master.join()
