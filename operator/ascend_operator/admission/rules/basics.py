"""Name, pool and model location"""

import json
import re
from typing import Final

from ascend_operator.admission.findings import Findings, Rule, correction, one_of, quote
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE
from ascend_operator.facts import location
from ascend_operator.facts.pools import pool_of
from ascend_operator.plan import layout, sources, weights
from ascend_operator.plan.resolved import ResolvedService

# etcd takes objects of up to 1.5 MiB.
LARGEST_REVISION: Final = 1 << 20
_POD_BYTES = 6 << 10

NAME = Rule("service-name", "The name can be a Service's: a DNS label that starts with a letter.")
MODEL_URI = Rule("model-uri", "Model URIs have one of the four forms, and use at most one hub.")
UNPINNED = Rule(
    "model-unpinned",
    "Weights cannot change between pods: what 0.1.0 accepted from a hub names a commit.",
    "warning",
)
SERVED_NAME = Rule("served-name", "The served name is printable, with no space at either end.")
SECRET_NAME = Rule("secret-name", "A Secret is named by a valid name and key.")
UNUSED_TOKEN = Rule("unused-token", "`model.tokenSecret` goes with a model on a hub.", "warning")
POOL = Rule("pool", "The pool is in the Helm values, has this accelerator and has an image.")
REVISION_SIZE = Rule(
    "revision-size", f"The pods of one instance of each role fit in {LARGEST_REVISION >> 20} MiB."
)

_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def is_object_name(name: str) -> bool:
    """Whether Kubernetes takes this as the name of a Secret or a claim."""
    return len(name) <= 253 and bool(_SUBDOMAIN.fullmatch(name))


def check_name(name: str) -> Findings:
    """Check the resource's name, which needs no spec."""
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        yield NAME.at(
            "metadata.name",
            f"{quote(name)} cannot name a Service.",
            "Use at most 63 lower-case letters, digits and hyphens, starting with a letter.",
        )


def _locations(service: ResolvedService) -> Findings:
    model = service.spec.model
    adapters = {f"adapters[{index}].uri": item.uri for index, item in enumerate(model.adapters)}
    hub = None
    for name, uri in {"uri": model.uri, "draftUri": model.draft_uri, **adapters}.items():
        if uri is None:
            continue
        field, where = f"spec.model.{name}", location.parse(uri)
        if where is None or (where.scheme == "pvc" and not is_object_name(where.source)):
            meant = next((p for p in ("hf://", "hostpath://") if location.parse(p + uri)), None)
            fix = f"Write {meant}{uri}." if meant else f"Use {location.FORMS}."
            yield MODEL_URI.at(field, "It is not a model URI.", fix)
        if where is None or not where.on_hub:
            continue
        hub = hub or where.scheme
        if where.scheme != hub:
            message = f"Other weights come from {hub}://, and an engine reads only one hub."
            yield MODEL_URI.at(field, message, "Put these on a volume.")
    if model.token_secret and not hub:
        yield UNUSED_TOKEN.at("spec.model.tokenSecret", "No model is on a hub.", "Remove it.")


def _unpinned(service: ResolvedService) -> Findings:
    """Only facts that 0.1.0 stored can lack a commit."""
    if not (service.running and service.facts):
        return
    for source in sources.every(service.spec):
        where = source.location
        if where.on_hub and not (where.is_pinned or weights.commit(service, source)):
            field = {"model": "uri", "draft-model": "draftUri"}.get(source.volume, "adapters")
            message = f"{where.hub_uri} was accepted without a commit, so pods may differ."
            fix = f"Write {where.scheme}://{where.source}@COMMIT."
            yield UNPINNED.at(f"spec.model.{field}", message, fix)


def _names(service: ResolvedService) -> Findings:
    spec = service.spec
    served = spec.model.served_name
    if served and (not served.isprintable() or served != served.strip()):
        message = f"Clients could not tell {quote(served)} from a plain name."
        yield SERVED_NAME.at("spec.model.servedName", message, "Remove the invisible characters.")
    for field, secret in (
        ("spec.model.tokenSecret", spec.model.token_secret),
        ("spec.router.apiKeySecret", spec.router.api_key_secret),
    ):
        if secret and not (
            is_object_name(secret.name) and re.fullmatch(r"(?!\.$|\.\.)[-.\w]+", secret.key, re.A)
        ):
            message = "It is not the name of a Secret and of a key in it."
            yield SECRET_NAME.at(field, message, "Name a Secret that holds the value.")


def _pool(service: ResolvedService) -> Findings:
    spec, site, pool = service.spec, service.site, service.pool
    fitting = [name for name, other in site.pools.items() if other.accelerator == spec.accelerator]
    if pool_of(spec, site) is None:
        fix = f"Use {one_of(fitting)}." if fitting else "Add it to the Helm values, or remove it."
        message = f"The Helm values have no pool {quote(spec.pool)}."
        yield POOL.at("spec.pool", message, correction(spec.pool or "", fitting, fix))
    elif pool.accelerator != spec.accelerator:
        message = f"Pool {pool.name} has {pool.accelerator} nodes, not {spec.accelerator}."
        fix = f"Set spec.accelerator to {pool.accelerator}, or name another pool."
        yield POOL.at("spec.pool", message, fix)
    if spec.accelerator not in site.runtime_images:
        message = f"The Helm values have no runtime image for {spec.accelerator}."
        yield POOL.at("spec.accelerator", message, "Add one to the Helm values.")


def _revision_size(service: ResolvedService) -> Findings:
    spec, pool = service.spec, service.pool
    if any(e.parallelism.devices > MAX_DEVICES_PER_ROLE for e in spec.engines().values()):
        return
    shared = _POD_BYTES + len(json.dumps(spec.kv_transfer.extra_config if spec.kv_transfer else {}))
    written = {name: len(role.engine.model_dump_json()) for name, role in service.roles.items()}
    # One more copy is kept as the role's identity.
    size = sum(
        (len(layout.members(spec, name, pool)) + 1) * (shared + own)
        for name, own in written.items()
    )
    if size > LARGEST_REVISION:
        yield REVISION_SIZE.at(
            f"spec.{max(written, key=written.__getitem__)}",
            f"Its pods would take about {size >> 10} KiB to store; the limit is "
            f"{LARGEST_REVISION >> 10}.",
            "Use fewer pods in an instance, or shorten args, env and podTemplate.",
        )


def check(service: ResolvedService) -> Findings:
    """Check what the service refers to: weights, Secrets and its pool."""
    yield from _locations(service)
    yield from _unpinned(service)
    yield from _names(service)
    yield from _pool(service)
    yield from _revision_size(service)
