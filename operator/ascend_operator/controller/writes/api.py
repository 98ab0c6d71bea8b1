"""The API server, as the holder of the Lease may write to it."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator

import aiohttp

from ascend_operator.api.base import Object
from ascend_operator.controller import managed_fields
from ascend_operator.controller.cache import Address, Cache
from ascend_operator.controller.kinds import KINDS, REVISION_KIND
from ascend_operator.controller.refusals import RefusedError
from ascend_runtime.kube import MERGE_PATCH, TRANSIENT_ERRORS, ApiError, Kube, key_of

# A conflict, an expired token and a server that is busy or stopping all pass by themselves.
_PASSING = (401, 409, 429, 502, 503)


def address_of(item: Object) -> Address:
    """The kind, namespace and name of an object."""
    return item["kind"], *key_of(item)


def path_at(address: Address) -> str:
    """The URL path of an object of an owned kind."""
    kind, namespace, name = address
    return KINDS[kind].path(namespace, name)


async def unless_conflict(write: Awaitable[Object]) -> Object | None:
    """The answer to a write, or None if the object exists already or has changed meanwhile."""
    try:
        return await write
    except ApiError as error:
        if error.status != 409:
            raise
        return None


class FencedApi:
    """Counts each write, and first calls `before_writing`, which raises once the Lease is lost."""

    def __init__(self, kube: Kube, cache: Cache, before_writing: Callable[[], None]) -> None:
        self.kube, self.cache, self._before_writing = kube, cache, before_writing
        self.writes = 0

    async def write(self, method: str, path: str, body: Object, *form: str, **query: str) -> Object:
        """`form` is the content type, if that is not plain JSON."""
        self._before_writing()
        self.writes += 1
        # Nothing reads the server's warnings, and to find them it parses an apply twice.
        query |= {"fieldManager": managed_fields.MANAGER, "fieldValidation": "Ignore"}
        return await self.kube.call(method, path, body, *form, **query)

    async def delete(self, address: Address, uid: str, grace: int | None) -> None:
        self._before_writing()
        self.writes += 1
        options = {} if grace is None else {"gracePeriodSeconds": grace}
        await self.kube.delete(path_at(address), uid, **options)

    @contextlib.contextmanager
    def attempt(self, address: Address) -> Iterator[None]:
        """Raise RefusedError for a failure on which a person may have to act."""
        try:
            yield
        except (*TRANSIENT_ERRORS, RefusedError) as error:
            self.cache.forget_writes(address)
            status = error.status if isinstance(error, ApiError) else None
            is_optional = address[0] in KINDS and KINDS[address[0]].optional
            just_deleted = status == 404 and not is_optional
            passing = status in _PASSING or just_deleted
            if passing or isinstance(error, aiohttp.ClientError | RefusedError):
                raise
            raise RefusedError.answering(address[0], address[2], error) from error

    async def amend(self, live: Object, metadata: Object, **fields: object) -> Object:
        """Change an object that has just been read. It fails if the object has changed since."""
        path, version = path_at(address_of(live)), live["metadata"]["resourceVersion"]
        patch = {"metadata": metadata | {"resourceVersion": version}, **fields}
        try:
            return await self.write("PATCH", path, patch, MERGE_PATCH)
        except ApiError as error:
            if error.status != 422 or live["kind"] != REVISION_KIND:
                raise
        # A patch rewrites the JSON in `data`, which must not change by a byte. Earlier releases
        # stored it as this client spells it, so sending it back whole gives the same bytes.
        whole = live | fields | {"metadata": live["metadata"] | metadata}
        return await self.write("PUT", path, whole)

    async def read(self, address: Address) -> Object:
        live = await self.kube.find(path_at(address))
        if live is None:
            raise ApiError(409, f"{address[0]} {address[2]} has just been deleted")
        return live
