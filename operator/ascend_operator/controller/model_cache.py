"""Observes and starts the downloads that fill a service's model cache."""

import asyncio
import time
from collections.abc import Mapping

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.status import Download, Instance
from ascend_operator.controller.lookups import Lookups
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import downloads, rollout
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.plan import names
from ascend_operator.render import model_cache
from ascend_runtime import contract

_POLL_SECONDS = 3


def _claim_problem(name: str, claim: Object | None, engine_pods: int) -> str | None:
    if claim is None:
        return f"The namespace has no claim {name}. Create it, or correct spec.model.cache."
    modes = claim["spec"].get("accessModes", [])
    if "ReadWriteMany" in modes or ("ReadWriteOnce" in modes and engine_pods <= 1):
        return None
    return (
        f"Claim {name} is {' and '.join(modes)}, so pods on other nodes could not write to it. "
        "In spec.model.cache, name a ReadWriteMany claim or a hostPath."
    )


class ModelCache:
    """The downloads of one service, in one reconciliation."""

    def __init__(
        self, service: ServiceSnapshot, instances: list[Instance], goal: rollout.Goal
    ) -> None:
        self._service, self._instances, self._goal = service, instances, goal
        in_use = {(goal.revision, role) for role in goal.hashes}
        in_use.update((record.revision, record.role) for record in instances)
        self._stored: dict[str, Object] = {}
        self._weights: dict[str, downloads.Weights] = {}
        for name, role in in_use:
            revision = service.revisions.get(name)
            if revision and (template := revision.templates.get(role)) and template.download:
                self._stored[key := names.digest(template.download)] = template.download
                per_node = "hostPath" in template.download["cache"]
                self._weights[template.hash] = downloads.Weights(key, per_node)
        self.records: list[Download] = []
        self._blocked: dict[str, str] = {}

    @property
    def pod_names(self) -> dict[str, Download]:
        """The pods that should exist."""
        name = self._service.owner.name
        return {downloads.pod_name(name, r): r for r in self.records if r.phase != "Complete"}

    @property
    def look_again_in(self) -> float | None:
        """Progress is in a log, and retries and missed copies are a matter of time."""
        awaited = self._stored and any(pod.awaits_model_since for pod in self._service.pods)
        return _POLL_SECONDS if self.pod_names or awaited else None

    async def advance(
        self, template_of: rollout.TemplateOf, lookups: Lookups, refused: Mapping[str, Cause]
    ) -> rollout.Goal:
        """Bring `records` up to date, and return the goal that can be pursued meanwhile."""
        service, goal = self._service, self._goal
        if not self._stored:
            return goal
        owner, before = service.owner, service.status.downloads or []

        def advanced(progress: Mapping[str, str], problems: Mapping[str, str]) -> rollout.Goal:
            seen = downloads.Observed(
                owner.name, time.time(), service.pods, self._weights, progress, problems
            )
            self.records, held = downloads.advance(before, self._instances, goal, template_of, seen)
            return held

        # The first pass says which pods and claims to ask about.
        advanced({}, {})
        running = [p for p in service.pods if p.name in self.pod_names and p.started_at]
        container = contract.MODEL_CACHE_CONTAINER
        lines = await asyncio.gather(
            *(lookups.last_log_line(owner.namespace, pod.name, container) for pod in running)
        )
        self._blocked = await self._claim_problems(lookups)
        problems = {name: cause.message for name, cause in refused.items()} | self._blocked
        return advanced({p.name: line for p, line in zip(running, lines, strict=True)}, problems)

    async def _claim_problems(self, lookups: Lookups) -> dict[str, str]:
        service, goal, found = self._service, self._goal, {}
        templates = service.revisions[goal.revision].templates
        engine_pods = sum(templates[role].size * count for role, count in goal.replicas.items())
        for name, record in self.pod_names.items():
            claim_name = self._stored[record.key]["cache"].get("claimName")
            if claim_name and service.get("Pod", name) is None:
                claim = await lookups.claim(service.owner.namespace, claim_name)
                if problem := _claim_problem(claim_name, claim, engine_pods):
                    found[name] = problem
        return found

    def missing_pods(self, site: Site) -> list[Object]:
        """The pods to create, once status has recorded their attempts."""
        service = self._service
        return [
            service.owner.adopt(model_cache.download_pod(name, self._stored[r.key], r.node, site))
            for name, r in self.pod_names.items()
            if service.get("Pod", name) is None and name not in self._blocked
        ]
