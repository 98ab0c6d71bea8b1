"""Waits until no router uses this pod's instance. It needs no operator, so evictions drain too."""

import json
import socket
import time
import urllib.error
import urllib.request

from ascend_runtime.guard.key import HEADER, EngineKey
from ascend_runtime.launch.health import fetch

_ASK_SECONDS = 0.25
_ANSWER_SECONDS = 3


def _held_by(address: str, port: str, instance: str) -> str | None:
    query = urllib.request.Request(f"http://{address}:{port}/instances/{instance}")
    try:
        if key := EngineKey.of_pod():
            query.add_header(HEADER, key.header_value().decode())
        answer = json.loads(fetch(query, _ANSWER_SECONDS))
    except OSError as error:
        # A router that does not run holds no requests; a silent one may.
        is_gone = isinstance(error, urllib.error.URLError) and isinstance(
            error.reason, ConnectionRefusedError
        )
        return None if is_gone else f"router {address} does not answer: {error}"
    return (
        f"router {address} reports {answer}" if answer["routable"] or answer["requests"] else None
    )


def _why_not_drained(routers: str, instance: str) -> str | None:
    host, _, port = routers.rpartition(":")
    try:
        found = socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_STREAM)
    except socket.gaierror as error:
        has_no_routers = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
        return None if has_no_routers else f"{host} cannot be resolved: {error}"
    return next(
        filter(None, (_held_by(str(address[0]), port, instance) for *_, address in found)), None
    )


def wait(routers: str, instance: str, seconds: float) -> None:
    """Return once every router has let go of the instance, or after `seconds`."""
    deadline, told = time.monotonic() + seconds, None
    while reason := _why_not_drained(routers, instance):
        if time.monotonic() >= deadline:
            print(f"{instance} stops after {seconds:g} s, though {reason}", flush=True)
            return
        if reason != told:
            print(f"Draining {instance}: {reason}", flush=True)
            told = reason
        time.sleep(_ASK_SECONDS)
    print(f"{instance} has drained", flush=True)
