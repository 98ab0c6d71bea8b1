"""Where an engine finds each source's weights: in the model cache, on a hub or on a volume."""

from dataclasses import replace
from typing import Final

from ascend_operator.facts.location import Location
from ascend_operator.plan import sources
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.plan.sources import Source

CACHE_MOUNT_POINT: Final = "/models/cache"
_DEFAULT_BRANCH = {"hf": "main", "modelscope": "master"}


def commit(service: ResolvedService, source: Source) -> str | None:
    """The commit that was inspected. 0.1.0 noted none for ModelScope, nor for an adapter."""
    if (facts := service.facts) is None:
        return None
    if source.is_adapter:
        return (facts.adapter_commits or {}).get(source.location.hub_uri)
    return facts.commit if source.volume == "model" else facts.draft_commit


def adapter_commits(service: ResolvedService) -> list[str]:
    """What a hash of the weights needs beside the model's and the draft's commit."""
    found = (commit(service, source) for source in sources.adapters(service.spec).values())
    return [each for each in found if each]


def _revision(service: ResolvedService, source: Source) -> str | None:
    return commit(service, source) or source.location.revision


def _cached(service: ResolvedService, source: Source) -> Location | None:
    where = source.location
    # vLLM takes no revision for an adapter, and ModelScope's client takes no commit.
    engine_can_pin = where.scheme == "hf" and not source.is_adapter
    if not where.on_hub or (engine_can_pin and not service.model_cache):
        return None
    return replace(where, revision=_revision(service, source) or _DEFAULT_BRANCH[where.scheme])


def cached_uris(service: ResolvedService) -> list[str]:
    """The hub revisions that the model cache, or else the pod, must hold before the engine runs."""
    found = (_cached(service, source) for source in sources.every(service.spec))
    return sorted({where.hub_uri for where in found if where})


def path(service: ResolvedService, source: Source) -> str:
    """What the engine is given: a folder in the pod, or a hub repository."""
    where = _cached(service, source)
    return f"{CACHE_MOUNT_POINT}/{where.cache_folder}" if where else source.path


def revision(service: ResolvedService, source: Source) -> str | None:
    """The revision that goes with `path`."""
    return None if _cached(service, source) else _revision(service, source)
