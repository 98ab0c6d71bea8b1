"""A running service, reached through the API server, so that only a kubeconfig is needed."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import aiohttp
import orjson
from prometheus_client.parser import text_string_to_metric_families

from ascend_operator.api.base import Object
from ascend_operator.plan import ports
from ascend_operator.qualify.backend import GateError
from ascend_operator.qualify.engine_call import TIMEOUT_SECONDS
from ascend_operator.render import engine_pod
from ascend_runtime import contract
from ascend_runtime.kube import ApiError, Kube, path_of


async def fetch_text(kube: Kube, path: str, body: Object | None = None, **query: str) -> str:
    """Get or post through the API server; any failure becomes a `GateError`."""
    try:
        return await kube.text(path, body, TIMEOUT_SECONDS, **query)
    except ApiError as error:
        raise GateError(f"{path} answered {error.status}: {str(error)[:400]}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise GateError(f"{path} did not answer: {error!r}") from error


async def pod_log(kube: Kube, pod_path: str) -> str:
    """Return the log of a pod's engine container."""
    return await fetch_text(kube, f"{pod_path}/log", container=engine_pod.CONTAINER)


@dataclass(frozen=True)
class ProxiedService:
    """A `Service` whose router is reached through the API server, and its engines from a pod."""

    kube: Kube
    namespace: str
    name: str
    # Runs `engine_call` with these arguments, and returns what it printed.
    call_engine: Callable[[Sequence[str]], Awaitable[str]]
    index: int = 0

    def instance(self, index: int) -> "ProxiedService":
        return replace(self, index=index)

    async def _pod(self, role: str) -> Object:
        instance = f"{'prefill' if role == 'prefill' else 'decode'}-{self.index}"
        selector = (
            f"{contract.SERVICE_LABEL}={self.name},{contract.ROLE_LABEL}={role},"
            f"{contract.INSTANCE_LABEL}={instance},{contract.MEMBER_LABEL}=0"
        )
        pods = path_of("v1", "Pod", self.namespace)
        if not (found := await self.kube.items(pods, labelSelector=selector)):
            raise GateError(f"The {role} pod of {self.name} is gone.")
        return found[0]

    async def _call(self, role: str, route: str, body: Object | None = None) -> str:
        if role == "router":
            service = path_of("v1", "Service", self.namespace, self.name)
            return await fetch_text(self.kube, f"{service}:http/proxy{route}", body)
        if role == "attention":
            pod, port = await self._pod("decode"), ports.AFD_METRICS
        else:
            pod, port = await self._pod(role), ports.BY_ROLE[role].http
        url = f"http://{pod['status']['podIP']}:{port}{route}"
        return await self.call_engine([url, orjson.dumps(body).decode()] if body else [url])

    async def ask(self, route: str, body: Object, *, role: str = "router") -> Object:
        reply: Object = orjson.loads(await self._call(role, route, body))
        return reply

    async def metric(self, role: str, name: str, **labels: str) -> float:
        text = await self._call(role, "/metrics")
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    async def log(self, role: str) -> str:
        name = (await self._pod(role))["metadata"]["name"]
        return await pod_log(self.kube, path_of("v1", "Pod", self.namespace, name))
