"""Where a model's files are, from its URI."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote

FORMS = "hf://org/name[@revision], modelscope://org/name[@revision], pvc://claim/path or hostpath:///path"

_HUB = re.compile(r"(hf|modelscope)://(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?/?", re.ASCII)
_CLAIM = re.compile(r"pvc://([a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?)(/.*)?")
_HOST = re.compile(r"hostpath://(/.+)")


def is_commit(revision: object) -> bool:
    """Whether this is the full id of a Git commit."""
    return bool(re.fullmatch(r"[0-9a-f]{40}", str(revision)))


@dataclass(frozen=True)
class Location:
    """A model URI, taken apart."""

    scheme: str
    # A hub repository, a claim, or a folder of the node.
    source: str
    revision: str | None = None
    # Within the claim.
    path: str = ""

    @property
    def on_hub(self) -> bool:
        return self.scheme in ("hf", "modelscope")

    @property
    def is_pinned(self) -> bool:
        """Whether its revision is a commit, which cannot move."""
        return is_commit(self.revision)

    @property
    def hub_uri(self) -> str:
        return f"{self.scheme}://{self.source}{f'@{self.revision}' if self.revision else ''}"

    @property
    def cache_folder(self) -> str:
        """Where a model cache keeps this revision of a hub repository."""
        return f"{self.scheme}/{self.source}/{quote(self.revision or '', safe='')}"

    def as_engine_sees_it(self, mount_point: str) -> str:
        return self.source if self.on_hub else str(PurePosixPath(mount_point, self.path))


def parse(uri: str) -> Location | None:
    """Take a URI apart, or give None if it has none of the `FORMS`."""
    if not uri.isprintable() or ".." in uri.split("/"):
        return None
    if hub := _HUB.fullmatch(uri):
        return Location(hub[1], hub[2], revision=hub[3])
    if claim := _CLAIM.fullmatch(uri):
        return Location("pvc", claim[1], path=str(PurePosixPath((claim[2] or "").strip("/"))))
    if host := _HOST.fullmatch(uri):
        return Location("hostpath", str(PurePosixPath(host[1])))
    return None
