"""The objects of an AscendInferenceGateway."""

from typing import Final

import orjson

from ascend_operator.api.base import GATEWAY_LABEL, Object
from ascend_operator.api.gateway import GatewaySpec
from ascend_operator.api.site import Site
from ascend_operator.plan import names, ports
from ascend_operator.render import common, http_route, limits, proxy, router
from ascend_operator.render.merge import merge
from ascend_operator.render.objects import Owner
from ascend_operator.render.proxy import named
from ascend_runtime import contract
from ascend_runtime.gateway.config import CONFIG_KEY, COUNTERS_PASSWORD, Config

CONTAINER: Final = "gateway"
# Holds the last accepted spec, which stays in force while an edit is refused.
SPEC_KEY: Final = "spec.json"
_KEY_FOLDER = "/var/run/ascend-inference/gateway-key"
_TENANTS_FOLDER = "/var/run/ascend-inference/tenant-keys"


def labels(gateway: str) -> dict[str, str]:
    """The labels that select a gateway's pods."""
    return {GATEWAY_LABEL: gateway, contract.ROLE_LABEL: CONTAINER}


def url(owner: Owner, spec: GatewaySpec) -> str:
    return f"http://{owner.name}.{owner.namespace}.svc:{spec.service.port}/v1"


def key_secret(owner: Owner, private_key: str, public_key: str) -> Object:
    """The operator cannot read it back, so its name tells which key it holds."""
    name = names.gateway_key(owner.name, public_key)
    return owner.adopt(named("v1", "Secret", name, immutable=True, stringData={"key": private_key}))


def _secrets(gateway: str, spec: GatewaySpec, public_key: str) -> dict[str, Object]:
    """By the folder of each. A whole Secret is mounted, so a new entry needs no new pod."""
    found: dict[str, Object] = {_KEY_FOLDER: {"secretName": names.gateway_key(gateway, public_key)}}
    for name in sorted({tenant.api_key_secret.name for tenant in spec.tenants}):
        # One tenant's missing Secret must not keep the pods from starting.
        found[f"{_TENANTS_FOLDER}/{name}"] = {"secretName": name, "optional": True}
    return found


def pod(owner: Owner, spec: GatewaySpec, site: Site, public_key: str) -> Object:
    """The Deployment's template."""
    name, counters = names.gateway(owner.name), spec.counters
    flags = [
        f"--gateway={owner.namespace}/{owner.name}",
        f"--config={name}",
        f"--private-key-file={_KEY_FOLDER}/key",
        f"--tenant-keys={_TENANTS_FOLDER}",
        *([f"--counters={counters.address}"] if counters else []),
    ]
    template = proxy.pod(CONTAINER, flags, labels(owner.name), name, spec.drain_seconds, site)
    (container,) = template["spec"]["containers"]
    template["spec"]["volumes"], container["volumeMounts"] = [], []
    for folder, secret in _secrets(owner.name, spec, public_key).items():
        volume = f"ais-{names.digest(folder)}"
        template["spec"]["volumes"].append({"name": volume, "secret": secret})
        container["volumeMounts"].append({"name": volume, "mountPath": folder, "readOnly": True})
    if counters and counters.password_secret:
        container["env"] = [common.from_secret(COUNTERS_PASSWORD, counters.password_secret)]
    merged: Object = merge(template, spec.pod_template)
    (own,) = (found for found in merged["spec"]["containers"] if found["name"] == CONTAINER)
    memory = f"{4096 + 2 * spec.limits.max_buffered_bytes // 2**20}Mi"
    limits.set_default(own, cpu="2", memory=memory)
    return merged


def objects(
    owner: Owner, spec: GatewaySpec, config: Config, site: Site, public_key: str
) -> list[Object]:
    """All but its Secret, in the order in which to apply them."""
    name, pods = names.gateway(owner.name), labels(owner.name)
    accepted = spec.model_dump(mode="json", exclude_defaults=True)
    data = {CONFIG_KEY: orjson.dumps(config).decode(), SPEC_KEY: orjson.dumps(accepted).decode()}
    entrance = [
        named("v1", "ConfigMap", name, data=data),
        proxy.public_service(owner.name, spec.service, pods),
    ]
    deployment = proxy.deployment(name, pods, pod(owner, spec, site, public_key))
    deployment["spec"]["replicas"] = spec.replicas
    budget = {"selector": {"matchLabels": pods}, "maxUnavailable": 1}
    # The admin port has the tenants' names and usage, for Prometheus.
    scrapers = [{"from": site.engine_peers}] if site.engine_peers else []
    ingress = [{"ports": [{"port": ports.ROUTER_HTTP}]}, *scrapers]
    found = [
        # Keys are asked for before a gateway is exposed, and until it no longer is.
        *(entrance if spec.tenants else reversed(entrance)),
        *([router.policy(name, {"matchLabels": pods}, ingress)] if site.network_policy else []),
        *proxy.account(name, [proxy.watching("configmaps", name)]),
        deployment,
        named("policy/v1", "PodDisruptionBudget", name, spec=budget),
        *http_route.objects(owner.name, spec.service.port, spec.parent_refs, spec.hostnames),
    ]
    return list(map(owner.adopt, found))
