"""The weights that a service reads, and where its pods find them."""

from dataclasses import dataclass
from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.spec import MAX_ADAPTERS, Spec
from ascend_operator.facts.location import Location, parse

_ADAPTERS = [f"ais-adapter-{index}" for index in range(MAX_ADAPTERS)]
# The volumes that weights can take in a pod, and the folder of each.
_FOLDERS = {"model": "main", "draft-model": "draft", **{name: name for name in _ADAPTERS}}
VOLUMES: Final = tuple(_FOLDERS)
MOUNT_POINTS: Final = tuple(f"/models/{folder}" for folder in _FOLDERS.values())


@dataclass(frozen=True)
class Source:
    """A model, a draft model or an adapter. Each lookup gives None for a malformed URI."""

    location: Location
    volume: str
    mount_point: str

    @property
    def is_adapter(self) -> bool:
        return self.volume in _ADAPTERS

    @property
    def path(self) -> str:
        """What the engine is given: a hub repository, or a folder in the pod."""
        return self.location.as_engine_sees_it(self.mount_point)


def _source(uri: str | None, volume: str) -> Source | None:
    location = parse(uri or "")
    return Source(location, volume, f"/models/{_FOLDERS[volume]}") if location else None


def model(spec: Spec) -> Source | None:
    """The served model."""
    return _source(spec.model.uri, "model")


def draft(spec: Spec) -> Source | None:
    """The draft model, if there is one."""
    return _source(spec.model.draft_uri, "draft-model")


def adapters(spec: Spec) -> dict[str, Source]:
    """The LoRA adapters, by the name that clients ask for."""
    ordered = sorted(spec.model.adapters, key=lambda adapter: adapter.name)
    return {
        adapter.name: source
        for volume, adapter in zip(_ADAPTERS, ordered, strict=False)
        if (source := _source(adapter.uri, volume))
    }


def hub_adapters(spec: Spec) -> list[str]:
    """The URIs of the adapters that inspection pins to a commit."""
    return sorted({a.location.hub_uri for a in adapters(spec).values() if a.location.on_hub})


def every(spec: Spec) -> list[Source]:
    """All that an engine pod mounts or downloads."""
    return [*filter(None, (model(spec), draft(spec))), *adapters(spec).values()]


def in_identity(model: Object) -> list[Source]:
    """The same, from the part `model` of a role's stored identity."""
    adapters = (where for _, where in sorted(model.get("adapters", {}).items()))
    stored = zip(VOLUMES, (model["uri"], model["draftUri"], *adapters), strict=False)
    return [
        Source(Location(*where), volume, f"/models/{_FOLDERS[volume]}")
        for volume, where in stored
        if where
    ]
