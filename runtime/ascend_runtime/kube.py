"""The Kubernetes API as plain dicts, on the official client's credentials and transport."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NoReturn, Self
from urllib.parse import urlencode
from urllib.request import getproxies

import aiohttp
import orjson
from kubernetes.aio import client, config

Object = dict[str, Any]

_JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=20)
_WATCH_SECONDS = 240
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 20, sock_connect=10)
_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The kinds in use whose plural is not their name with an s.
_PLURALS = {"Endpoints": "endpoints", "NetworkPolicy": "networkpolicies"}
# What YAML refuses, or reads as a line break, where JSON takes it as it is.
_NOT_FOR_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")

log = logging.getLogger(__name__)


class ApiError(Exception):
    """An error answer of the API server, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoClusterError(Exception):
    """No usable kubeconfig, and not in a pod."""


TRANSIENT_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


def resource_path(
    api_version: str, plural: str, namespace: str | None = None, name: str = ""
) -> str:
    """The URL path of an object, or of its collection if no name is given."""
    root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{scope}/{plural}/{name}".rstrip("/")


def path_of(api_version: str, kind: str, namespace: str | None = None, name: str = "") -> str:
    """`resource_path` for a kind whose plural is regular, or is listed in this module."""
    return resource_path(api_version, _PLURALS.get(kind, f"{kind.lower()}s"), namespace, name)


def _as_yaml(body: Object) -> bytes:
    """JSON that YAML reads alike. The client's own has surrogate pairs, which YAML refuses."""
    text = orjson.dumps(body).decode()
    return _NOT_FOR_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def key_of(item: Object) -> tuple[str, str]:
    """An object's namespace and name."""
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


def is_ready(pod: Object) -> bool:
    """Whether a pod or node is ready, and not being deleted."""
    return not pod["metadata"].get("deletionTimestamp") and any(
        condition["type"] == "Ready" and condition["status"] == "True"
        for condition in pod.get("status", {}).get("conditions", ())
    )


class Kube:
    """A connection to one cluster."""

    def __init__(self, configuration: Any, namespace: str) -> None:
        # Watches hold their connections, so a limit would starve ordinary calls.
        configuration.connection_pool_maxsize = 0
        # Else aiohttp looks for a proxy and a .netrc at every call, each on a thread.
        configuration.client_session_kwargs = {"trust_env": bool(getproxies())}
        self._client = client.ApiClient(configuration)
        self.namespace = namespace

    @classmethod
    async def connect(cls, kubeconfig: Path | None = None) -> Self:
        """Use the given kubeconfig, else the pod's account, else the user's kubeconfig."""
        configuration = client.Configuration()
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ
        file = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        try:
            if in_pod and kubeconfig is None:
                config.load_incluster_config(configuration)
                return cls(configuration, _ACCOUNT_NAMESPACE.read_text())
            await config.load_kube_config(file, client_configuration=configuration)
            _, active = config.list_kube_config_contexts(file)
        except config.ConfigException as error:
            raise NoClusterError(str(error)) from error
        return cls(configuration, active["context"].get("namespace", "default"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self._client.close()

    async def _open(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout: aiohttp.ClientTimeout,
        body: Object | None = None,
        content_type: str = _JSON,
        accept: str = _JSON,
    ) -> aiohttp.ClientResponse:
        sent: Object | bytes | None = body
        if content_type == APPLY_PATCH and body is not None:
            # With a parameter in the type, the client leaves the bytes alone.
            sent, content_type = _as_yaml(body), f"{APPLY_PATCH}; charset=utf-8"
        headers = {"Accept": accept, "Content-Type": content_type}
        await self._client.update_params_for_auth(headers, [], ["BearerToken"], path, method, None)
        url = f"{self._client.configuration.host}{path}?{urlencode(query)}"
        reply = await self._client.call_api(method, url, headers, sent, _request_timeout=timeout)
        response: aiohttp.ClientResponse = reply.response
        if response.status >= 400:
            text = await response.text()
            # A proxied server's error has no message of the API's form.
            status = orjson.loads(text) if response.content_type == _JSON else {}
            raise ApiError(response.status, status.get("message", text))
        return response

    async def call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        content_type: str = _JSON,
        /,
        **query: str,
    ) -> Object:
        """Make one request, and return its answer. Raises ApiError for an error status."""
        response = await self._open(method, path, query, _CALL_TIMEOUT, body, content_type)
        answer: Object = orjson.loads(await response.read())
        return answer

    async def text(self, path: str, body: Object | None, seconds: float, **query: str) -> str:
        """A log, or the answer of a server behind the API's proxy. A body is posted."""
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(total=seconds)
        response = await self._open(method, path, query, timeout, body, accept="*/*")
        return await response.text(errors="replace")

    async def stream(self, path: str, **query: str) -> AsyncIterator[bytes]:
        """The pieces of an answer that has no time limit, such as a followed log."""
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=10)
        async with await self._open("GET", path, query, timeout, accept="*/*") as response:
            async for piece in response.content.iter_any():
                yield piece

    async def find(self, path: str) -> Object | None:
        """The object at a path, or None if there is none."""
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def items(self, path: str, **query: str) -> list[Object]:
        """The objects of a collection, from one request."""
        found: list[Object] = (await self.call("GET", path, **query))["items"]
        return found

    async def each(self, path: str, **query: str) -> AsyncIterator[Object]:
        """The objects of a collection of any size, from answers of which none is long to parse."""
        async for listing in self._pages(path, 100, query):
            for item in listing["items"]:
                yield item

    async def _pages(self, path: str, size: int, query: dict[str, str]) -> AsyncIterator[Object]:
        page = {"limit": str(size)}
        while True:
            listing = await self.call("GET", path, **query, **page)
            yield listing
            if not (token := listing["metadata"].get("continue")):
                return
            page["continue"] = token

    async def delete(self, path: str, uid: str, **options: int) -> None:
        """Delete this very object. One that is gone, or replaced under its name, is no error."""
        try:
            await self.call("DELETE", path, {"preconditions": {"uid": uid}, **options})
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def watch(
        self,
        path: str,
        on_list: Callable[[list[Object]], None],
        on_event: Callable[[Object, bool], None],
        on_error: Callable[[Exception], float] | None = None,
        /,
        **query: str,
    ) -> NoReturn:
        """Give `on_list` all matching objects, then `on_event` each change and whether it is a
        deletion. After a gap in the watch, `on_list` is called again. `on_error` takes the place
        of the warning, and says how many seconds to wait."""
        while True:
            try:
                version = await self._list_all(path, on_list, query)
                while True:
                    version = await self._watch_from(version, path, on_event, query)
            except TRANSIENT_ERRORS as error:
                if on_error is None:
                    log.warning("Watching %s failed, and will be retried: %r", path, error)
                await asyncio.sleep(on_error(error) if on_error else 1)

    async def _list_all(
        self, path: str, on_list: Callable[[list[Object]], None], query: dict[str, str]
    ) -> str:
        found: list[Object] = []
        async for listing in self._pages(path, 250, query):
            found += listing["items"]
        on_list(found)
        return str(listing["metadata"]["resourceVersion"])

    async def _watch_from(
        self,
        version: str,
        path: str,
        on_event: Callable[[Object, bool], None],
        query: dict[str, str],
    ) -> str:
        watch = {
            **query,
            "watch": "1",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
            "resourceVersion": version,
        }
        async with await self._open("GET", path, watch, _WATCH_TIMEOUT) as response:
            async for line in response.content:
                event = orjson.loads(line)
                item = event["object"]
                if event["type"] == "ERROR":
                    raise ApiError(item["code"], item["message"])
                version = item["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    on_event(item, event["type"] == "DELETED")
        return version

    async def follow(
        self, path: str, on_change: Callable[[dict[str, Object]], None], **query: str
    ) -> NoReturn:
        """Call `on_change` with all matching objects, by uid, now and at every change."""
        current: dict[str, Object] = {}

        def on_list(items: list[Object]) -> None:
            current.clear()
            current.update((item["metadata"]["uid"], item) for item in items)
            on_change(current)

        def on_event(item: Object, deleted: bool) -> None:
            if deleted:
                current.pop(item["metadata"]["uid"], None)
            else:
                current[item["metadata"]["uid"]] = item
            on_change(current)

        await self.watch(path, on_list, on_event, **query)
