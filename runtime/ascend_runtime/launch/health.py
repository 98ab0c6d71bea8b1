"""Whether the pod's engines are ready, and whether one that listens has stopped generating."""

import json
import threading
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from ascend_runtime.launch.processes import LaunchError, Process

_LOOK_SECONDS = 1
_ANSWER_SECONDS = 10
_LOOKS_PER_STALL = 10
# One of these changes whenever the engine takes a step, also within a long prompt.
_PROGRESS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc")
_ESTABLISHED = "01"
# Proxy variables are for the model hub, never for our own pods.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str, timeout: float = _ANSWER_SECONDS) -> bytes:
    try:
        with _direct.open(url, timeout=timeout) as response:
            return bytes(response.read())
    except HTTPException as error:
        raise OSError(error) from error


def _clients(port: int) -> set[str]:
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return {row[2] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _ESTABLISHED}


class _Watch:
    """Only looks: a request of our own could upset an engine that takes transferred KV alone."""

    def __init__(self, process: Process, port: int, stall_seconds: float) -> None:
        self.name, self.ready = process.name, False
        self._port, self._url, self._stall_seconds = port, f"http://127.0.0.1:{port}", stall_seconds
        self._progress: list[str] = []
        self._waiting: set[str] = set()
        self._moved_at = self._next_look = 0.0

    def run(self, on_stall: Callable[[str], None]) -> None:
        answered_at = None
        while True:
            try:
                fetch(f"{self._url}/health")
                self.ready, answered_at = True, time.monotonic()
                if self._stall_seconds and self._has_stalled():
                    return on_stall(
                        f"{self.name} holds requests but has made no token for "
                        f"{self._stall_seconds:g} s"
                    )
            except OSError:
                self.ready = False
                if answered_at and 0 < self._stall_seconds < time.monotonic() - answered_at:
                    return on_stall(f"{self.name} has not answered for {self._stall_seconds:g} s")
            time.sleep(_LOOK_SECONDS)

    def _has_stalled(self) -> bool:
        now = time.monotonic()
        if now < self._next_look:
            return False
        self._next_look = now + self._stall_seconds / _LOOKS_PER_STALL
        # vLLM's load stays up after a cancelled request, so a client must also still be there.
        clients = (
            _clients(self._port) if json.loads(fetch(f"{self._url}/load"))["server_load"] else set()
        )
        lines = fetch(f"{self._url}/metrics").decode().splitlines() if clients else []
        progress = [line for line in lines if line.startswith(_PROGRESS)]
        self._waiting &= clients
        if progress != self._progress or not self._waiting:
            self._progress, self._waiting, self._moved_at = progress, clients, now
        return now - self._moved_at >= self._stall_seconds


class Health:
    """Serves the pod's probes. It is ready when every process that serves HTTP is."""

    def __init__(self, processes: list[Process], port: int, stall_seconds: float) -> None:
        self.stopping = False
        self.has_served = False
        self._watches = [_Watch(p, p.port, stall_seconds) for p in processes if p.port is not None]
        health = self

        class Probes(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_response(200 if health.is_ready() else 503)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_arguments: object) -> None:
                pass

        try:
            self._server = ThreadingHTTPServer(("", port), Probes)
        except OSError as error:
            raise LaunchError(f"Cannot listen on port {port}: {error.strerror}.") from None

    def is_ready(self) -> bool:
        ready = not self.stopping and all(watch.ready for watch in self._watches)
        self.has_served |= ready
        return ready

    def start(self, on_stall: Callable[[str], None]) -> None:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        for watch in self._watches:
            threading.Thread(target=watch.run, args=[on_stall], daemon=True).start()
