"""The least that a worker thread and a queue can cost, for the workloads that they dominate."""

import queue
import socket
import threading
from contextlib import closing
from functools import partial
from statistics import median
from urllib.parse import urlsplit

from pydantic_core import from_json

from .callers import SIDES, caller
from .measure import cpu_of, isolate
from .results import duration
from .server import serving
from .speed import WORKLOADS, iterated, side_by_side

ROUNDS = 15


class Bare:
    """Reads Chat with no HTTP, deadlines or checks: a socket, a JSON parse and a hand-over."""

    def __init__(self, url):
        self._url = urlsplit(url)

    def pieces(self, prompt):
        texts = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(texts.put,)).start()
        return iter(texts.get, None)

    def _read(self, put):
        with socket.create_connection((self._url.hostname, self._url.port)) as sock:
            sock.sendall(f"POST {self._url.path} HTTP/1.1\r\n\r\n".encode())
            sock.shutdown(socket.SHUT_WR)  # so that the server closes after its answer
            while data := sock.recv(65536):
                for event in data.split(b"data: {")[1:]:
                    choices = from_json(b"{" + event.partition(b"\n")[0])["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        put(text)
        put(None)


def main():
    isolate()
    with serving() as server:
        for name, work in ("iterate", iterated), ("streams", side_by_side):
            workload = WORKLOADS[name]
            url = server.url("chat", workload.answer)
            ours, sdk = (caller(side, "chat", url) for side in SIDES)
            clients = {"floor": Bare(url), "llmretry": ours, "sdk": sdk}
            with closing(ours), closing(sdk):
                rounds = [
                    [cpu_of(partial(work, client, workload.answer)) for client in clients.values()]
                    for _ in range(ROUNDS)
                ]
            costs = [median(spent) / workload.count for spent in zip(*rounds, strict=True)]
            print(workload.title)
            for side, cost in zip(clients, costs, strict=True):
                print(f"  {side:10}{duration(cost):>8} a token, ratio {costs[-1] / cost:.2f}")


if __name__ == "__main__":
    main()
