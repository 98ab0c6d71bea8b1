"""An accepted spec, rendered and stored. Repair and scaling work from this alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Self

import orjson

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Router
from ascend_operator.engines import profile
from ascend_operator.engines.images import FIRST_RELEASE, Image
from ascend_operator.plan import identity, layout, names, weights
from ascend_operator.plan.identity import Identity
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import engine_pod, kv_pool, model_cache, router
from ascend_runtime import contract

FORMAT: Final = 1


class UnknownFormatError(Exception):
    """A later release of the operator wrote this revision."""


@dataclass(frozen=True)
class Template:
    """One prefill or decode instance."""

    hash: str
    pairing: str | None
    size: int
    # JSON of its identity, pods and PodGroup: compact, and parsed only to start an instance.
    body: bytes
    # What must be in the model cache, and how it gets there.
    download: Object | None = None

    def load(self) -> Object:
        loaded: Object = orjson.loads(self.body)
        return loaded


@dataclass(frozen=True)
class Revision:
    """The data of one ControllerRevision.

    Format 1 keeps each identity under the key "meaning", and the router's part under "front".
    """

    name: str
    # A hash of `identity.model_files`.
    model_files: str
    model_facts: Object | None
    default_image: Image
    # The release of the engine profile that its hashes were made with.
    profile: str
    pool: str
    templates: dict[str, Template]
    port: int
    router_hash: str
    router_body: bytes
    # The rules that its spec waived, which a rollback restores.
    waive: tuple[str, ...] = ()
    # The pod of the KV pool's master.
    kv_pool: Object | None = None
    # The image that spec.runtime.release chose in place of the default.
    release_image: str | None = None
    # JSON of its spec, without defaults and the fields that change no pod. 0.1.0 stored none.
    spec: bytes | None = None

    def identity(self) -> Identity:
        """What it was made from, to compare an edit with."""
        roles = {role: template.load()["meaning"] for role, template in self.templates.items()}
        asked = orjson.loads(self.router_body)["meaning"]
        runtime, image = roles["decode"]["runtime"], self.default_image
        if "image" in runtime:
            image = Image.named(runtime["image"], FIRST_RELEASE)
        image = Image(self.release_image or image.reference, runtime.get("release", image.release))
        return Identity(profile.named(self.profile), self.default_image, image, roles, asked)

    def _media_domains(self) -> list[str]:
        """Routers fetch the media, so they enforce this flag of the engines."""
        flag, decode = "--allowed-media-domains", self.templates["decode"]
        # A template can be large, and this is asked at every reconciliation.
        if flag.encode() not in decode.body:
            return []
        return list(map(str, decode.load()["meaning"]["decode"]["args"].get(flag, ())))

    def router_settings(self) -> Router:
        return Router.model_validate(orjson.loads(self.router_body)["meaning"]["router"])

    def router_objects(self, service: str, site: Site) -> list[Object]:
        """Rendered anew, so that Helm values and the operator's image reach running services."""
        asked = orjson.loads(self.router_body)["meaning"]
        settings, drain_seconds = asked["router"], asked["timeouts"]["drainSeconds"]
        media = router.Media(asked.get("model", {}).get("mediaHosts", ()), self._media_domains())
        found = router.objects(
            service, Router.model_validate(settings), drain_seconds, site, self.pool, media
        )
        return found + (
            kv_pool.objects(service, self.kv_pool, site, self.pool) if self.kv_pool else []
        )

    def data(self) -> Object:
        default = self.default_image
        is_implied = default == Image.named(default.reference, FIRST_RELEASE)
        return {
            "format": FORMAT,
            "modelFiles": self.model_files,
            "modelFacts": self.model_facts,
            "defaultImage": default.reference,
            **({} if is_implied else {"defaultRelease": default.release}),
            **({"releaseImage": self.release_image} if self.release_image else {}),
            **({} if self.profile == FIRST_RELEASE else {"engineProfile": self.profile}),
            **({"waive": list(self.waive)} if self.waive else {}),
            **({"kvPool": self.kv_pool} if self.kv_pool else {}),
            **({"spec": orjson.loads(self.spec)} if self.spec else {}),
            "port": self.port,
            "front": {"hash": self.router_hash, **orjson.loads(self.router_body)},
            "roles": {
                role: {"hash": template.hash, "pairing": template.pairing, **template.load()}
                for role, template in self.templates.items()
            },
        }

    @classmethod
    def from_data(cls, name: str, data: Object) -> Self:
        later = "Install the release that wrote it, or a later one."
        if data.get("format") != FORMAT:
            raise UnknownFormatError(
                f"Revision {name} has format {data.get('format')}, and this operator reads "
                f"{FORMAT}. {later}"
            )
        if (release := data.get("engineProfile", FIRST_RELEASE)) not in profile.RELEASES:
            raise UnknownFormatError(
                f"Revision {name} is for vllm-ascend {release}, of which this operator has no "
                f"profile. {later}"
            )

        def body(stored: Object) -> bytes:
            return orjson.dumps({k: v for k, v in stored.items() if k not in ("hash", "pairing")})

        return cls(
            name=name,
            model_files=data["modelFiles"],
            model_facts=data.get("modelFacts"),
            default_image=Image.named(
                data["defaultImage"], data.get("defaultRelease", FIRST_RELEASE)
            ),
            release_image=data.get("releaseImage"),
            profile=release,
            pool=data["roles"]["decode"]["meaning"]["pool"],
            templates={
                role: Template(
                    stored["hash"],
                    stored.get("pairing"),
                    len(stored["pods"]),
                    body(stored),
                    stored.get("download"),
                )
                for role, stored in data["roles"].items()
            },
            port=data["port"],
            router_hash=data["front"]["hash"],
            router_body=body(data["front"]),
            waive=tuple(data.get("waive", ())),
            kv_pool=data.get("kvPool"),
            spec=orjson.dumps(data["spec"]) if "spec" in data else None,
        )


def name_for(service: ResolvedService) -> str:
    """The name of the ControllerRevision that holds this spec."""
    return names.child(service.name, service.identity.revision_hash(service.spec.waive))


def _pod_group(service: ResolvedService, members: list[layout.Member]) -> Object | None:
    if not service.pool.volcano:
        return None
    devices = sum(member.devices for member in members)
    spec: Object = {
        "minMember": len(members),
        "minResources": {service.pool.resource_name: str(devices)},
    }
    if service.pool.queue:
        spec["queue"] = service.pool.queue
    metadata = {
        "labels": engine_pod.gang_labels(service),
        "annotations": engine_pod.gang_annotations(service, members),
    }
    return {"metadata": metadata, "spec": spec}


def _paired_on(asked: Identity, stored: Iterable[Revision]) -> str | None:
    """A hash of the KV layout, which a stored revision shares exactly if it has that layout."""
    if asked.kv_layout is None:
        return None
    # A stored hash may have been made from fewer flags than count today.
    known = [(r.templates["decode"].load()["pairedOn"], r.identity().kv_layout) for r in stored]
    for digest, kv_layout in known:
        if kv_layout == asked.kv_layout:
            return str(digest)
    fresh = names.digest(asked.kv_layout)
    while any(fresh == digest for digest, _ in known):
        fresh = names.digest([fresh])
    return fresh


def _template(
    service: ResolvedService, role: str, paired_on: str | None, previous: Revision | None
) -> Template:
    asked, facts = service.identity.roles[role], service.facts
    commit, draft_commit = (facts.commit, facts.draft_commit) if facts else (None, None)
    adapters = weights.adapter_commits(service)
    pairing = paired_on and names.digest([paired_on, service.image, commit, *adapters])
    digest = names.digest([asked, service.image, commit, draft_commit, pairing, *adapters])
    # A role that the edit does not touch keeps its pods, even if they would now render otherwise.
    if previous and (kept := previous.templates.get(role)) and kept.hash == digest:
        return kept
    members = layout.instance(service.spec, role, service.pool)
    pods = [engine_pod.template(service, member, members) for member in members]
    for pod in pods:
        pod["metadata"]["labels"][contract.TEMPLATE_LABEL] = digest
        if pairing:
            pod["metadata"]["labels"][contract.PAIRING_LABEL] = pairing
    body: Object = {
        "meaning": asked,
        "pairedOn": paired_on,
        "pods": pods,
        "podGroup": _pod_group(service, members),
    }
    if download := model_cache.download(service):
        body["download"] = download
    return Template(digest, pairing, len(pods), orjson.dumps(body), download)


def build(
    service: ResolvedService, previous: Revision | None = None, others: Iterable[Revision] = ()
) -> Revision:
    """Render a service that has passed admission. It was resolved against `previous`.

    Instances of the `others` may still run beside its own.
    """
    spec, asked = service.spec, service.identity
    paired_on = _paired_on(asked, [previous, *others] if previous else others)
    # An operator that is rolled back to an earlier release reads these objects.
    objects = router.objects(
        service.name, spec.router, spec.timeouts.drain_seconds, service.site, service.pool.name
    )
    by_release = not spec.runtime.image and service.image != service.default_image.reference
    router_part = {"meaning": asked.router, "objects": objects}
    written = identity.without_controls(spec.model_dump(mode="json", exclude_defaults=True))
    return Revision(
        name=name_for(service),
        model_files=names.digest(identity.model_files(spec)),
        model_facts=service.facts.dump() if service.facts else None,
        default_image=service.default_image,
        profile=asked.profile.release,
        pool=asked.roles["decode"]["pool"],
        templates={role: _template(service, role, paired_on, previous) for role in asked.roles},
        port=spec.router.service.port,
        router_hash=names.digest(router_part),
        router_body=orjson.dumps(router_part),
        waive=tuple(sorted(set(spec.waive))),
        kv_pool=kv_pool.master_pod(service),
        release_image=service.image if by_release else None,
        spec=orjson.dumps({key: part for key, part in written.items() if part or key != "router"}),
    )
