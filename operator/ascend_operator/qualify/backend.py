"""What the steps need of a cluster."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Final, Protocol

from ascend_operator.api.base import Object

SERVED_NAME: Final = "qualify"
FILES_MOUNT: Final = "/opt/qualify/ais_references"
OUTPUT_MOUNT: Final = "/output"


class GateError(Exception):
    """A check failed, or could not be made. The text says why."""


class Service(Protocol):
    async def ask(self, route: str, body: Object, *, role: str = "router") -> Object:
        """Another role than the router's is asked directly, at its first pod."""

    async def metric(self, role: str, name: str, **labels: str) -> float:
        """The sum of the matching samples of the role's first pod."""

    async def log(self, role: str) -> str: ...


class Backend(Protocol):
    async def run_pod(
        self,
        name: str,
        command: Sequence[str],
        *,
        files: Mapping[str, str] | None = None,
        output: Path | None = None,
    ) -> str:
        """The log of a command run in the engine's image, with one NPU."""

    def serving(self, name: str, spec: Object) -> AbstractAsyncContextManager[Service]:
        """`spec` lacks what says where it runs: accelerator, pool and image."""
