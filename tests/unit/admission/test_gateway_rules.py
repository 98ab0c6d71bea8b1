"""The rules of a gateway, and of a service's HTTPRoute."""

import re
from pathlib import Path

import pytest
import yaml

from ascend_operator.admission.gateway_review import review_gateway
from ascend_operator.admission.rules import gateways
from ascend_operator.cli.main import main
from tests.unit.admission.builders import judge


def tenant(name="a", key="a", more=""):
    return f"{{name: {name}, apiKeySecret: {{name: keys, key: '{key}'}}, {more}}}"


def model(*sides, name="chat"):
    return f"{{name: {name}, services: [{', '.join(sides or ['{name: v1}'])}]}}"


def reviewed(text):
    return review_gateway("llm", yaml.safe_load(f"{{{text}}}"))


LIMITED = f"tenants: [{tenant(more='limits: {requestsPerMinute: 1}')}]"
BROKEN = [
    ("gateway-repeated", "models", f"models: [{model()}, {model()}]"),
    ("gateway-repeated", "models[0].services", f"models: [{model('{name: a}', '{name: a}')}]"),
    ("gateway-repeated", "tenants", f"tenants: [{tenant()}, {tenant(key='b')}]"),
    ("gateway-repeated", "tenants", f"tenants: [{tenant()}, {tenant('b')}]"),
    ("gateway-weights", "models[0].services", f"models: [{model('{name: a, weight: 0}')}]"),
    (
        "gateway-tenant-models",
        "tenants[0].models",
        f"models: [{model()}], tenants: [{tenant(more='models: [caht]')}]",
    ),
    ("gateway-open", "service.type", "service: {type: LoadBalancer}"),
    ("gateway-open", "parentRefs", "parentRefs: [{name: public}]"),
    ("gateway-open", "podTemplate.spec.hostNetwork", "podTemplate: {spec: {hostNetwork: true}}"),
    ("gateway-open", "allowAnonymous", f"allowAnonymous: true, tenants: [{tenant()}]"),
    ("gateway-counters", "counters.address", "counters: {address: 'redis://:hidden@valkey:6379'}"),
    ("gateway-counters", "counters.address", "counters: {address: 'valkey:70000'}"),
    ("gateway-unshared-limits", "counters", f"replicas: 2, {LIMITED}"),
    ("gateway-buffer", "limits.maxBufferedBytes", "limits: {maxBufferedBytes: 100000}"),
    ("field-value", "hostnames", "hostnames: [llm.example.com]"),
    ("field-value", "hostnames[0]", "hostnames: ['https://llm.example.com']"),
    ("field-value", "hostnames[0]", "hostnames: ['192.0.2.1']"),
    ("field-value", "tenants[0].apiKeySecret.key", f"tenants: [{tenant(key='../key')}]"),
    ("field-value", "service.type", "service: {type: Public}"),
    (
        "unknown-field",
        "tenants[0].tokensPerMinute",
        f"tenants: [{tenant(more='tokensPerMinute: 1')}]",
    ),
    ("unknown-field", "nodeSelector", "nodeSelector: {}"),
    ("pod-shape", "podTemplate.spec.nodeSelectr", "podTemplate: {spec: {nodeSelectr: {}}}"),
    (
        "pod-owned",
        "podTemplate.spec.containers[0].args",
        "podTemplate: {spec: {containers: [{name: gateway, args: []}]}}",
    ),
    ("label-syntax", "service.annotations", "service: {annotations: {'a b': c}}"),
]
SOUND = [
    "",
    f"replicas: 2, counters: {{address: '[fd00::1]:6379'}}, {LIMITED}",
    f"tenants: [{tenant(more='models: [any]')}], parentRefs: [{{name: a}}], hostnames: ['*.a.org']",
    "allowAnonymous: true, service: {type: NodePort}",
    f"models: [{model('{name: a, weight: 0}', '{name: a, adapter: sql}')}]",
    "podTemplate: {spec: {containers: [{name: gateway, resources: {requests: {cpu: 4}}}]}}",
]


@pytest.mark.parametrize(("rule", "field", "text"), BROKEN)
def test_a_rule_finds_what_breaks_it(rule, field, text):
    found = reviewed(text)
    findings = found.errors + found.warnings
    assert (rule, f"spec.{field}") in [(finding.rule, finding.field) for finding in findings]
    assert (found.spec is None) == (rule != gateways.UNSHARED.id)
    assert "hidden" not in str(findings)


@pytest.mark.parametrize("text", SOUND)
def test_a_sound_spec_passes(text):
    found = reviewed(text)
    assert found.spec and found.errors == found.warnings == []


def test_every_rule_of_gateways_is_tested():
    assert {rule.id for rule in gateways.RULES} <= {case[0] for case in BROKEN}


def test_a_misplaced_field_is_shown_its_place():
    (limit,) = reviewed(f"tenants: [{tenant(more='tokensPerMinute: 1')}]").errors
    assert limit.fix == "Move it under spec.tenants.limits."
    assert "spec.podTemplate.spec.nodeSelector" in reviewed("nodeSelector: {}").errors[0].fix


@pytest.mark.parametrize(
    ("router", "rules"),
    [
        ("parentRefs: [{name: public}], apiKeySecret: {name: a, key: b}", []),
        ("hostnames: [a.org]", ["field-value"]),
    ],
)
def test_a_services_route(router, rules):
    assert [error.rule for error in judge(f"router: {{{router}}}").errors] == rules


def test_validate_judges_the_documented_gateway_and_names_the_line_of_a_fault(tmp_path, capsys):
    text = re.findall(r"```yaml\n(.*?)```", Path("docs/gateway.md").read_text(), re.DOTALL)[0]
    (file := tmp_path / "llm.yaml").write_text(text)
    assert (main(["validate", str(file)]), capsys.readouterr().out) == (0, "llm: accepted\n")
    file.write_text(text.replace("models: [chat]", "models: [chatt]"))
    assert main(["validate", str(file)]) == 1
    assert re.search(r"line 18: error: .*Write chat\.", capsys.readouterr().out)
