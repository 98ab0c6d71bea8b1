"""Who calls: the tenants, and their keys in mounted files that may change."""

import asyncio
import hmac
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ascend_runtime.gateway.config import TenantConfig
from ascend_runtime.gateway.estimates import Habits
from ascend_runtime.gateway.limits.counts import Limits
from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.front.keys import key_digests, offered_digests

_REREAD_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tenant:
    """One caller. A gateway without tenants has one, whose name is empty."""

    name: str = ""
    limits: Limits = field(default_factory=Limits)
    weight: int = 1
    models: frozenset[str] | None = None
    # Those who share cached prefixes have the same. No client knows it.
    cache_secret: bytes = b""
    habits: Habits = field(default_factory=Habits)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def private(self, name: object) -> str:
        """A name in the engines' caches that no other tenant's request can have."""
        return hmac.digest(self.cache_secret, repr(name).encode(), "sha256")[:24].hex()


class Tenants:
    """Finds a request's tenant by its key."""

    def __init__(self, folder: Path, secret: bytes) -> None:
        self.by_name: dict[str, Tenant] = {}
        self._folder, self._secret = folder, secret
        self._anonymous = Tenant()
        self._files: dict[str, str] = {}
        # By path, what `stat` said when the file was read, and its keys.
        self._read: dict[str, tuple[object, set[bytes]]] = {}
        self._owners: dict[bytes, Tenant] = {}

    def configure(self, tenants: dict[str, TenantConfig]) -> None:
        self.by_name = {name: self._tenant(name, config) for name, config in tenants.items()}
        self._files = {name: str(self._folder / c.key_file) for name, c in tenants.items()}
        self._read_files()
        self._index()

    def identify(self, headers: dict[bytes, bytes]) -> Tenant:
        if not self.by_name:
            return self._anonymous
        for digest in offered_digests(headers):
            if tenant := self._owners.get(digest):
                return tenant
        message = (
            "Send one of your tenant's API keys, in the header "
            "`Authorization: Bearer <key>` or `x-api-key: <key>`."
        )
        raise RequestError(401, "invalid_api_key", message)

    async def follow_files(self) -> NoReturn:
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            if self._read_files():
                self._index()

    def _tenant(self, name: str, config: TenantConfig) -> Tenant:
        sharing = f"group {config.cache_group}" if config.cache_group else f"tenant {name}"
        return Tenant(
            name,
            Limits(
                config.requests_per_minute, config.tokens_per_minute, config.concurrent_requests
            ),
            config.weight,
            None if config.models is None else frozenset(config.models),
            hmac.digest(self._secret, sharing.encode(), "sha256"),
            self.by_name[name].habits if name in self.by_name else Habits(),
        )

    def _read_files(self) -> bool:
        """Say whether any has changed."""
        before = self._read
        self._read = {path: self._keys_in(path) for path in self._files.values()}
        return self._read != before

    def _keys_in(self, path: str) -> tuple[object, set[bytes]]:
        known = self._read.get(path, (None, set()))
        try:
            found = os.stat(path)
            if (version := (found.st_ino, found.st_mtime_ns, found.st_size)) == known[0]:
                return known
            return version, key_digests(Path(path).read_text("utf-8-sig", "surrogateescape"), path)
        except FileNotFoundError:
            return None, set()
        except OSError as error:
            log.error("The keys in %s cannot be read, so the last ones stay valid: %s", path, error)
            return known

    def _index(self) -> None:
        owners: dict[bytes, list[str]] = {}
        for name, path in self._files.items():
            for digest in self._read[path][1]:
                owners.setdefault(digest, []).append(name)
        self._owners = {key: self.by_name[of[0]] for key, of in owners.items() if len(of) == 1}
        for names in {tuple(names) for names in owners.values() if len(names) > 1}:
            log.error("Tenants %s share a key, so it lets nobody in", " and ".join(names))
        if keyless := [name for name, path in self._files.items() if not self._read[path][1]]:
            log.error(
                "The Secret of these tenants is missing, or has no key: %s", ", ".join(keyless)
            )
