"""Which services a gateway uses, and the objects that it gets."""

from dataclasses import replace

import msgspec
import pytest

from ascend_operator.api.base import GATEWAY_KIND
from ascend_operator.api.gateway import GatewaySpec
from ascend_operator.api.site import Site
from ascend_operator.lifecycle.routes import routed
from ascend_operator.plan.gateway import Offer, resolve
from ascend_operator.render import gateway
from ascend_operator.render.objects import Owner
from ascend_runtime.gateway.__main__ import parse_arguments
from ascend_runtime.gateway.config import CONFIG_KEY, Config

KEY = "platform", "llm"
OFFER = Offer("2020", ("chat",), False, frozenset(), 8000, True, 256)
TENANT = {"name": "a", "apiKeySecret": {"name": "keys", "key": "a"}}


def resolved(offers, **spec):
    by_key = {tuple(name.split("/")): replace(OFFER, **given) for name, given in offers.items()}
    config, models = resolve(KEY, GatewaySpec.model_validate(spec), by_key)
    served = {
        name: [(side.service, side.served_name) for side in sides]
        for name, sides in config.models.items()
    }
    return served, {model.name: [side.state for side in model.services] for model in models}


def test_with_no_list_the_oldest_service_of_the_namespace_keeps_a_name():
    served, states = resolved(
        {
            "platform/a-new": {"created": "2021", "names": ("chat", "poems")},
            "platform/old": {"names": ("chat", "sql"), "is_ready": False},
            "platform/keyed": {"names": ("private",), "has_keys": True},
            "other/foreign": {"names": ("foreign",), "gateways": frozenset([KEY])},
        }
    )
    assert served == {
        "chat": [("platform/old", "chat")],
        "poems": [("platform/a-new", "poems")],
        "sql": [("platform/old", "sql")],
    }
    assert (states["chat"], states["private"]) == (["NotReady", "NameTaken"], ["NeedsTenants"])


@pytest.mark.parametrize(
    ("model", "side", "offer", "state", "served_name"),
    [
        ("alias", {}, {}, "Ready", "chat"),
        ("sql", {}, {"names": ("chat", "sql")}, "Ready", "sql"),
        ("alias", {"adapter": "sql"}, {"names": ("chat", "sql")}, "Ready", "sql"),
        ("alias", {"adapter": "sql"}, {}, "Missing", None),
        ("alias", {"weight": 0}, {}, "Ready", None),
        ("alias", {"name": "absent"}, {}, "Missing", None),
        ("alias", {}, {"has_keys": True}, "Ready", "chat"),
        ("alias", {"namespace": "team"}, {}, "NotAllowed", None),
        ("alias", {"namespace": "team", "name": "absent"}, {}, "NotAllowed", None),
        ("alias", {"namespace": "team"}, {"gateways": {("team", "llm")}}, "NotAllowed", None),
        ("alias", {"namespace": "team"}, {"gateways": {KEY}}, "Ready", "chat"),
    ],
)
def test_a_listed_service(model, side, offer, state, served_name):
    name = f"{side.get('namespace', 'platform')}/v1"
    models = [{"name": model, "services": [{"name": "v1"} | side]}]
    served, states = resolved({name: offer}, models=models, tenants=[TENANT])
    assert (served[model], states[model]) == ([(name, served_name)] if served_name else [], [state])


def rendered(**fields):
    spec = GatewaySpec.model_validate(fields)
    config, _ = resolve(KEY, spec, {("platform", "v1"): OFFER})
    owner = Owner("llm", "platform", kind=GATEWAY_KIND)
    return config, {
        item["kind"]: item for item in gateway.objects(owner, spec, config, Site(), "k")
    }


def test_the_program_reads_what_is_rendered_for_it():
    tenant = TENANT | {"models": ["chat"], "limits": {"tokensPerMinute": 5}}
    config, found = rendered(tenants=[tenant], counters={"address": "valkey:6379"})
    assert msgspec.json.decode(found["ConfigMap"]["data"][CONFIG_KEY], type=Config) == config
    (container,) = found["Deployment"]["spec"]["template"]["spec"]["containers"]
    name, settings = parse_arguments(container["args"])
    assert (name, settings.counters) == (found["ConfigMap"]["metadata"]["name"], "valkey:6379")
    files = settings.private_key_file, settings.tenant_keys / config.tenants["a"].key_file
    assert [str(f.parent) for f in files] == [m["mountPath"] for m in container["volumeMounts"]]


def test_tenants_models_and_limits_change_no_pod():
    other = {"name": "b", "apiKeySecret": {"name": "keys", "key": "b"}, "weight": 3}
    models = [{"name": "alias", "services": [{"name": "v1"}]}]
    _, after = rendered(tenants=[other, TENANT], models=models, limits={"queueSeconds": 1})
    assert after["Deployment"] == rendered(tenants=[TENANT])[1]["Deployment"]


def test_keys_are_asked_for_before_a_gateway_is_exposed_and_until_it_no_longer_is():
    assert list(rendered(tenants=[TENANT])[1])[:2] == ["ConfigMap", "Service"]
    assert list(rendered()[1])[:2] == ["Service", "ConfigMap"]


def test_a_route_has_no_timeout_and_its_owner_hears_what_became_of_it():
    parents = [{"name": "public", "sectionName": "tls"}]
    _, found = rendered(parentRefs=parents, hostnames=["a.org"], service={"port": 80})
    route = found["HTTPRoute"]
    (rule,) = route["spec"]["rules"]
    assert (rule["backendRefs"], rule["timeouts"]) == (
        [{"name": "llm", "port": 80}],
        {"request": "0s"},
    )
    assert (route["spec"]["parentRefs"], route["spec"]["hostnames"]) == (parents, ["a.org"])
    assert routed(route).status == "Unknown"
    refusal = {"type": "Accepted", "status": "False", "reason": "NotAllowedByListeners"}
    route["status"] = {"parents": [{"parentRef": parents[0], "conditions": [refusal]}]}
    assert routed(route) == ("False", "NotAllowedByListeners", "public: NotAllowedByListeners")
