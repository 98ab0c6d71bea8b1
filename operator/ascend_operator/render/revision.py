"""An accepted spec, rendered and stored. Repair and scaling work from this alone."""

from dataclasses import dataclass
from typing import Final, Self

import orjson

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts.chips import pool_of
from ascend_operator.plan import engine, layout, meaning, names
from ascend_operator.render import engine_pod, front
from ascend_runtime import contract

FORMAT: Final = 1


class UnknownFormatError(Exception):
    pass


@dataclass(frozen=True)
class Template:
    """One prefill or decode instance."""

    hash: str
    pairing: str | None
    size: int
    # JSON of its meaning, pods and PodGroup: compact, and parsed only to start an instance.
    body: bytes

    def load(self) -> Object:
        loaded: Object = orjson.loads(self.body)
        return loaded


@dataclass(frozen=True)
class Revision:
    name: str
    # A hash of `meaning.model_files`: while that stays, so do the facts and the default image.
    model_files: str
    model_facts: Object | None
    default_image: str
    templates: dict[str, Template]
    port: int
    front_hash: str
    front_size: int
    front_body: bytes

    def front(self) -> Object:
        """The router's meaning, and the objects that the service has once."""
        loaded: Object = orjson.loads(self.front_body)
        return loaded

    def data(self) -> Object:
        return {
            "format": FORMAT,
            "modelFiles": self.model_files,
            "modelFacts": self.model_facts,
            "defaultImage": self.default_image,
            "port": self.port,
            "front": {"hash": self.front_hash, **self.front()},
            "roles": {
                role: {"hash": template.hash, "pairing": template.pairing, **template.load()}
                for role, template in self.templates.items()
            },
        }

    @classmethod
    def from_data(cls, name: str, data: Object) -> Self:
        if data.get("format") != FORMAT:
            raise UnknownFormatError(
                f"Revision {name} has format {data.get('format')}, and this operator reads "
                f"{FORMAT}. Install the release that wrote it, or a later one."
            )

        def body(stored: Object) -> bytes:
            return orjson.dumps({k: v for k, v in stored.items() if k not in ("hash", "pairing")})

        return cls(
            name=name,
            model_files=data["modelFiles"],
            model_facts=data.get("modelFacts"),
            default_image=data["defaultImage"],
            templates={
                role: Template(
                    stored["hash"], stored.get("pairing"), len(stored["pods"]), body(stored)
                )
                for role, stored in data["roles"].items()
            },
            port=data["port"],
            front_hash=data["front"]["hash"],
            front_size=len(data["front"]["objects"]),
            front_body=body(data["front"]),
        )


def name_for(service: str, spec: Spec) -> str:
    return names.child(service, meaning.revision_hash(service, spec))


def has_same_model(previous: Revision | None, spec: Spec) -> bool:
    return previous is not None and previous.model_files == names.digest(meaning.model_files(spec))


def _pod_group(resolved: engine.Resolved, members: list[layout.Member]) -> Object | None:
    if not resolved.pool.volcano:
        return None
    devices = sum(member.devices for member in members)
    spec: Object = {
        "minMember": len(members),
        "minResources": {resolved.pool.resource_name: str(devices)},
    }
    if resolved.pool.queue:
        spec["queue"] = resolved.pool.queue
    metadata = {
        "labels": engine_pod.gang_labels(resolved),
        "annotations": engine_pod.gang_annotations(resolved, members),
    }
    return {"metadata": metadata, "spec": spec}


def _template(
    resolved: engine.Resolved, role: str, site: Site, previous: Revision | None
) -> Template:
    service, spec = resolved.service, resolved.spec
    meant = meaning.of_role(service, spec, role)
    paired_on = meaning.pairing(service, spec)
    pairing = paired_on and names.digest([paired_on, resolved.image, resolved.commit])
    digest = names.digest([meant, resolved.image, resolved.commit, resolved.draft_commit, pairing])
    # A role that the edit does not touch keeps its pods, even if they would now render otherwise.
    if previous and (kept := previous.templates.get(role)) and kept.hash == digest:
        return kept
    members = layout.instance(spec, role, resolved.pool)
    pods = [engine_pod.template(resolved, member, members, site) for member in members]
    for pod in pods:
        pod["metadata"]["labels"][contract.TEMPLATE_LABEL] = digest
        if pairing:
            pod["metadata"]["labels"][contract.PAIRING_LABEL] = pairing
    body = {
        "meaning": meant,
        "pairedOn": paired_on,
        "pods": pods,
        "podGroup": _pod_group(resolved, members),
    }
    return Template(digest, pairing, len(pods), orjson.dumps(body))


def build(
    service: str,
    spec: Spec,
    site: Site,
    model_facts: Object | None,
    previous: Revision | None = None,
) -> Revision:
    """`spec` must have passed admission."""
    pool = pool_of(spec, site)
    assert pool is not None
    keeps_image = previous is not None and has_same_model(previous, spec)
    default_image = (
        previous.default_image
        if previous and keeps_image
        else site.runtime_images[spec.accelerator]
    )
    facts = model_facts or {}
    image = spec.runtime.image or default_image
    resolved = engine.Resolved(
        service, spec, pool, image, facts.get("commit"), facts.get("draftCommit")
    )
    shared = {"meaning": meaning.of_router(spec), "objects": front.objects(service, spec, site)}
    return Revision(
        name=name_for(service, spec),
        model_files=names.digest(meaning.model_files(spec)),
        model_facts=model_facts,
        default_image=default_image,
        templates={
            role: _template(resolved, role, site, previous) for role in meaning.scalable_roles(spec)
        },
        port=spec.router.service.port,
        front_hash=names.digest(shared),
        front_size=len(shared["objects"]),
        front_body=orjson.dumps(shared),
    )
