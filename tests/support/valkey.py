"""A real Valkey server on loopback."""

import socket
import subprocess
import time
from pathlib import Path

from ascend_sandbox.supply import cache, conda
from tests.support.router_pods import free_ports

LOCK = Path(__file__).with_name("valkey.conda.jsonl")


def program():
    folder = cache.ensure(cache.entry("valkey", LOCK), lambda to: conda.install(LOCK, to))
    return folder / "bin" / "valkey-server"


class Valkey:
    """It keeps its port when it is stopped and started again, and forgets its data."""

    def __init__(self, *options):
        (self.port,) = free_ports(1)
        self.address = f"127.0.0.1:{self.port}"
        self._command = [program(), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._command += options

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                return socket.create_connection(("127.0.0.1", self.port)).close()
            except ConnectionRefusedError:
                time.sleep(0.01)
        raise RuntimeError("Valkey did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_exception):
        self.stop()
