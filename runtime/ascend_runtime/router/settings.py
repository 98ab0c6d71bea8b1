"""The router's flags and variables."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from ascend_runtime import contract

_MIB = 2**20


def _flag(default: Any, meaning: str, least: float = 1, most: float = math.inf) -> Any:
    return field(default=default, metadata={"help": meaning, "range": (least, most)})


@dataclass(frozen=True, slots=True)
class Settings:
    """How one router runs. Each limit is also a field of the manifest's `router.limits`."""

    service: str = field(metadata={"help": "name of the AscendInferenceService"})
    host: str = _flag("", "address to listen on; all of them if empty")
    port: int = _flag(8000, "port for clients", most=65535)
    admin_port: int = _flag(9000, "port for metrics, readiness and drain queries", most=65535)
    linger_seconds: float = _flag(5.0, "time to keep accepting after SIGTERM", least=0)
    drain_seconds: float = _flag(300.0, "further time for running requests to end", least=0)
    max_requests: int = _flag(2048, "requests in progress at once")
    max_body_bytes: int = _flag(32 * _MIB, "size of one request body")
    max_buffered_bytes: int = _flag(256 * _MIB, "size of all request bodies held at once")
    client_timeout_seconds: float = _flag(
        60.0, "time for a client to send its body, or to make room for more output", least=0.01
    )
    queue_seconds: float = _flag(0.0, "time to wait for room, or for a ready instance", least=0)
    max_queued: int = _flag(4096, "requests waiting for room at once")
    max_choices: int = _flag(16384, "answers that one request asks for: its prompts times n")
    engine_silence_seconds: float = _flag(
        900.0, "time for which a connected engine may be silent; no limit if 0", least=0
    )
    attempts: int = _flag(3, "engine failures without output after which a request fails")
    max_moves: int = _flag(2, "moves of a stream whose engine fails in mid-answer", least=0)
    max_recomputes: int = _flag(32, "resubmissions of a request that decode hands back", least=0)
    max_media_bytes: int = _flag(64 * _MIB, "size of all media that one request names by URL")
    media_seconds: float = _flag(30.0, "time to fetch all of one request's media", least=0.01)
    media_hosts: str = _flag("", "hosts without a public address that may serve media, by spaces")
    media_domains: str = _flag("", "if given, the only other hosts that a media URL may name")
    # These two come from variables. The file has one key on each line, and may change.
    api_key_file: str | None = None
    api_key: str | None = field(default=None, repr=False)


def limit_field(setting: str) -> str:
    """The manifest's name for a limit, which refusals give: `router.limits.maxRequests`."""
    first, *others = setting.split("_")
    return f"`router.limits.{first}{''.join(map(str.title, others))}`"


def _number_within(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not least <= value <= most:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number


def parse_settings(arguments: Sequence[str]) -> Settings:
    """Read the command line and the keys' variables, or exit with a message that names the flag."""
    parser = argparse.ArgumentParser(prog="python3 -m ascend_runtime.router", allow_abbrev=False)
    for setting in fields(Settings):
        if not setting.metadata:
            continue
        name, meaning = "--" + setting.name.replace("_", "-"), setting.metadata["help"]
        if setting.default is MISSING:
            parser.add_argument(name, required=True, help=meaning)
            continue
        kind = type(setting.default)
        parser.add_argument(
            name,
            type=str if kind is str else _number_within(kind, *setting.metadata["range"]),
            default=setting.default,
            help=f"{meaning} (default: %(default)r)",
        )
    flags = vars(parser.parse_args(arguments))
    key_file = os.environ.get(contract.API_KEY_FILE)
    # Beside a file, the variable is only for older routers: its keys may have been withdrawn.
    api_key = None if key_file else os.environ.get(contract.API_KEY)
    # Secrets made from files often end in a newline, which no header can carry.
    settings = Settings(**flags, api_key_file=key_file, api_key=api_key and api_key.strip())
    if settings.api_key == "":
        parser.error(f"{contract.API_KEY} is empty: give it a key, or unset it to ask for none")
    if settings.port == settings.admin_port:
        parser.error("--admin-port must differ from --port")
    if settings.max_body_bytes > settings.max_buffered_bytes:
        parser.error("--max-buffered-bytes must be at least --max-body-bytes")
    return settings
