"""Whether the pod's engines are ready, and whether one that listens has stopped generating."""

import json
import math
import threading
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ascend_runtime.launch import connections
from ascend_runtime.launch.processes import LaunchError, Process

_LOOK_SECONDS = 1
_ANSWER_SECONDS = 10
_LOOKS_PER_STALL = 10
# vLLM's default, in seconds.
_KEEP_ALIVE = 5
# Short enough to see an answered connection before the server closes it.
_LONGEST_PAUSE = 3
# One of these changes whenever the engine takes a step, also within a long prompt.
_PROGRESS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc")
# Proxy variables are for the model hub, never for our own pods.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str | urllib.request.Request, timeout: float = _ANSWER_SECONDS) -> bytes:
    """Return the body of a GET. Every failure is an `OSError`."""
    try:
        with _direct.open(url, timeout=timeout) as response:
            return bytes(response.read())
    except HTTPException as error:
        raise OSError(error) from error


class _StallClock:
    """Adds up the time in which some client waits for an engine that takes no step.

    Clients may give up sooner than the limit, so it need not be the same client, and the clock
    only pauses while there is none. It sends no request to generate: that could upset an engine
    that takes transferred KV alone.
    """

    def __init__(self, port: int, keep_alive_seconds: float) -> None:
        self._port, self._url = port, f"http://127.0.0.1:{port}"
        # The server closes a connection that is idle for this long, so a quieter one has a request.
        self._quiet_seconds = keep_alive_seconds + _LOOK_SECONDS
        self._waiting: set[int] = set()
        self._progress: list[str] = []
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def look(self) -> float:
        """Return the seconds of waiting since the engine last took a step or answered."""
        now, quiet = time.monotonic(), connections.quiet_seconds(self._port)
        elapsed, self._looked_at = now - self._looked_at, now
        waited = self._waiting & quiet.keys()
        self._waiting = {key for key, seconds in quiet.items() if seconds > self._quiet_seconds}
        if waited - self._waiting:
            # A request that was slow to reach the engine, as with a far image, has been answered.
            self._seconds = 0
        # vLLM's load stays up after a cancelled request, so it proves nothing without a client.
        if self._waiting and json.loads(fetch(f"{self._url}/load"))["server_load"]:
            lines = fetch(f"{self._url}/metrics").decode().splitlines()
            progress = [line for line in lines if line.startswith(_PROGRESS)]
            if progress != self._progress:
                self._progress, self._seconds = progress, 0
            elif waited:
                self._seconds += elapsed
        return self._seconds


class _Watch:
    """Follows one engine's readiness, and reports it once it has stalled."""

    def __init__(self, process: Process, port: int, stall_seconds: float) -> None:
        self.name, self.ready = process.name, False
        self._url, self._stall_seconds = f"http://127.0.0.1:{port}", stall_seconds
        keep_alive = process.environment.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "")
        self._clock = _StallClock(port, int(keep_alive) if keep_alive.isdecimal() else _KEEP_ALIVE)

    def run(self, on_stall: Callable[[str], None]) -> None:
        answered_at, next_look = None, 0.0
        pause = min(self._stall_seconds / _LOOKS_PER_STALL, _LONGEST_PAUSE)
        while True:
            try:
                fetch(f"{self._url}/health")
                self.ready, answered_at = True, time.monotonic()
                if self._stall_seconds and answered_at >= next_look:
                    next_look = answered_at + pause
                    if self._clock.look() >= self._stall_seconds:
                        return on_stall(
                            f"{self.name} holds requests but has made no token for "
                            f"{self._stall_seconds:g} s"
                        )
            except OSError:
                self.ready = False
                if answered_at and 0 < self._stall_seconds < time.monotonic() - answered_at:
                    return on_stall(f"{self.name} has not answered for {self._stall_seconds:g} s")
            except connections.UnavailableError as error:
                print(f"Warning: a stall of {self.name} will go unnoticed: {error}", flush=True)
                next_look = math.inf
            time.sleep(_LOOK_SECONDS)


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
        """Whether the pod can take requests now."""
        ready = not self.stopping and all(watch.ready for watch in self._watches)
        self.has_served |= ready
        return ready

    def start(self, on_stall: Callable[[str], None]) -> None:
        """Serve the probes and watch each engine, in threads. `on_stall` gets the cause."""
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        for watch in self._watches:
            threading.Thread(target=watch.run, args=[on_stall], daemon=True).start()
