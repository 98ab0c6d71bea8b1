"""Waits until no router uses this pod's instance. It needs no operator, so evictions drain too."""

import json
import socket
import time
import urllib.error

from ascend_runtime.launch.health import fetch

_ASK_SECONDS = 0.25
_ANSWER_SECONDS = 3


def _is_done(address: str, port: str, instance: str) -> bool:
    try:
        answer = json.loads(fetch(f"http://{address}:{port}/instances/{instance}", _ANSWER_SECONDS))
    except urllib.error.URLError as error:
        # A router that does not run holds no requests; a silent one may.
        return isinstance(error.reason, ConnectionRefusedError)
    except OSError:
        return False
    return not answer["routable"] and answer["requests"] == 0


def _is_drained(routers: str, instance: str) -> bool:
    host, _, port = routers.rpartition(":")
    try:
        found = socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_STREAM)
    except socket.gaierror as error:
        return error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
    return all(_is_done(str(address[0]), port, instance) for *_, address in found)


def wait(routers: str, instance: str, seconds: float) -> None:
    print(f"Draining {instance}, for at most {seconds:g} s", flush=True)
    deadline = time.monotonic() + seconds
    while not _is_drained(routers, instance):
        if time.monotonic() >= deadline:
            print("Requests are still running, and will be cut short", flush=True)
            return
        time.sleep(_ASK_SECONDS)
