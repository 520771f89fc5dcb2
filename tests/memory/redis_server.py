"""A real redis-server of our own, on a loopback port that the system chose."""

import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress


class RedisServer:
    def __init__(self, password="hunter2"):
        with socket.create_server(("127.0.0.1", 0)) as chosen:
            self.port = chosen.getsockname()[1]
        self.password, self.url = password, f"redis://:{password}@127.0.0.1:{self.port}/0"
        self._folder = tempfile.TemporaryDirectory()
        self.start()

    def start(self):
        import redis

        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--requirepass", self.password, "--dir", self._folder.name]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self.client = redis.Redis.from_url(self.url)
        while self._process.poll() is None:
            with suppress(redis.ConnectionError):
                return self.client.ping()
            time.sleep(0.01)
        raise RuntimeError("redis-server did not start")

    def stop(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self._folder.cleanup()
