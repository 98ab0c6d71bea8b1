"""The gate's pods and services on a real cluster: made, awaited, and always removed."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ascend_operator.api.base import Object
from ascend_operator.api.status import Status
from ascend_operator.lifecycle import observed
from ascend_operator.qualify import objects, proxy
from ascend_operator.qualify.backend import GateError, Service
from ascend_operator.qualify.target import Target
from ascend_operator.render import limits
from ascend_runtime import contract
from ascend_runtime.kube import ApiError, Kube, path_of

_LOOK_SECONDS = 1
_REMOVAL_SECONDS = 300
_LAST_WORDS = 400


class Cluster:
    """A `Backend` on the cluster of the current kubeconfig."""

    def __init__(
        self,
        kube: Kube,
        namespace: str,
        target: Target,
        seconds: float,
        progress: Callable[[str], None],
    ) -> None:
        self._kube, self._namespace, self._target = kube, namespace, target
        self._seconds, self._progress = seconds, progress
        self._prefix = f"qualify-{secrets.token_hex(2)}"
        self._calls = itertools.count(1)

    async def _wait(
        self, name: str, look: Callable[[], Awaitable[str | None]], seconds: float
    ) -> None:
        """`look` says what is still awaited, or None."""
        deadline, told = time.monotonic() + seconds, None
        while (awaited := await look()) is not None:
            if time.monotonic() > deadline:
                raise GateError(f"{name} did not get further in {seconds:g} s: {awaited}")
            if awaited and awaited != told:
                self._progress(f"{name}: {(told := awaited)}")
            await asyncio.sleep(_LOOK_SECONDS)

    @contextlib.asynccontextmanager
    async def _existing(self, item: Object) -> AsyncIterator[str]:
        name = item["metadata"]["name"]
        collection = path_of(item["apiVersion"], item["kind"], self._namespace)
        path, may_exist = f"{collection}/{name}", True
        try:
            try:
                await self._kube.call("POST", collection, item)
            except ApiError as error:
                may_exist = error.status >= 500
                raise GateError(f"The cluster refused {item['kind']} {name}: {error}") from error
            yield path
        finally:
            # An interrupted request may have created it all the same.
            if may_exist and (found := await self._kube.find(path)):
                await self._kube.delete(path, found["metadata"]["uid"])

    async def _wait_for_devices(self, name: str) -> None:
        """The next check needs the devices that this one's pods hold."""

        async def look() -> str | None:
            pods = path_of("v1", "Pod", self._namespace)
            served = await self._kube.items(pods, labelSelector=f"{contract.SERVICE_LABEL}={name}")
            return (
                "removing its pods" if served or await self._kube.find(f"{pods}/{name}") else None
            )

        await self._wait(name, look, _REMOVAL_SECONDS)

    async def _log_after_running(self, pod: Object) -> str:
        name = pod["metadata"]["name"]

        async def look() -> str | None:
            seen = observed.pod(await self._kube.call("GET", path))
            if seen.ending and not seen.succeeded:
                cause = observed.one_line(seen.message[-_LAST_WORDS:]) or seen.ending
                raise GateError(f"Pod {name} failed: {cause}")
            return None if seen.ending else seen.trouble or "running"

        quotas = await self._kube.items(path_of("v1", "ResourceQuota", self._namespace))
        limits.fill(pod["spec"], limits.required_by(quotas))
        async with self._existing(pod) as path:
            await self._wait(name, look, self._seconds)
            return await proxy.pod_log(self._kube, path)

    async def _call_engine(self, service: str, arguments: Sequence[str]) -> str:
        name = f"{self._prefix}-call-{next(self._calls)}"
        pod = objects.engine_call(name, service, self._target.site, arguments)
        return await self._log_after_running(pod)

    async def run_pod(
        self,
        name: str,
        command: Sequence[str],
        *,
        files: Mapping[str, str] | None = None,
        output: Path | None = None,
    ) -> str:
        name = f"{self._prefix}-{name}"
        async with contextlib.AsyncExitStack() as made:
            made.push_async_callback(self._wait_for_devices, name)
            if files:
                await made.enter_async_context(self._existing(objects.files(name, dict(files))))
            pod = objects.task_pod(
                name, self._target, command, has_files=bool(files), output=output
            )
            return await self._log_after_running(pod)

    async def _awaited_of_service(self, path: str) -> str | None:
        status = Status.model_validate((await self._kube.call("GET", path)).get("status", {}))
        accepted, ready = status.condition("Accepted"), status.condition("Ready")
        if accepted is None:
            return "waiting for the operator, which must watch this namespace"
        if accepted.reason in ("Refused", "InspectionFailed"):
            raise GateError(accepted.message)
        for instance in status.instances:
            if instance.last_failure or instance.phase == "Failed":
                raise GateError(instance.last_failure or instance.message)
        if ready and ready.reason == "Serving":
            return None
        return (ready if ready and accepted.status == "True" else accepted).message

    @contextlib.asynccontextmanager
    async def serving(self, name: str, spec: Object) -> AsyncIterator[Service]:
        name = f"{self._prefix}-{name.lower()}"
        async with contextlib.AsyncExitStack() as made:
            made.push_async_callback(self._wait_for_devices, name)
            path = await made.enter_async_context(
                self._existing(objects.service(name, self._target, spec))
            )
            await self._wait(name, lambda: self._awaited_of_service(path), self._seconds)
            root = f"{path_of('v1', 'Service', self._namespace, name)}:http/proxy"

            async def routed() -> str | None:
                # Endpoints and the router's own view both trail the status.
                try:
                    await proxy.fetch_text(self._kube, f"{root}/v1/models")
                except GateError as error:
                    return str(error)
                return None

            await self._wait(name, routed, min(self._seconds, 120))
            try:
                call = partial(self._call_engine, name)
                yield proxy.ProxiedService(self._kube, self._namespace, name, call)
            except GateError:
                # A dead engine says more than the request that it dropped.
                await self._awaited_of_service(path)
                raise
