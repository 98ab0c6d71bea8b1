"""The CustomResourceDefinitions, generated from the API types."""

from typing import Any

from ascend_operator.api.base import (
    API_VERSION,
    GATEWAY_KIND,
    ROLE_KIND,
    SERVICE_KIND,
    Model,
    Object,
)
from ascend_operator.api.gateway import GatewaySpec, GatewayStatus
from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import RoleSpec, RoleStatus, Status

_SERVICE_NAME_RULE = {
    "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')",
    "message": "metadata.name also names a Service: use at most 63 lower-case letters, digits "
    "and hyphens, starting with a letter",
}
# Mistakes that need no engine facts, refused even while the webhook is down.
_SPEC_RULES = [
    *(
        {
            "rule": f"!has(self.{role}) || !has(self.{role}.autoscale) "
            f"|| !has(self.{role}.replicas)",
            "fieldPath": f".{role}.replicas",
            "message": "autoscale sets the count: remove replicas, or autoscale",
        }
        for role in INSTANCE_ROLES
    ),
    {
        "rule": "!self.decode.dbo.enabled || has(self.ffn)",
        "fieldPath": ".decode.dbo",
        "message": "DBO overlaps attention with an FFN role: add spec.ffn, or turn DBO off",
    },
    {
        "rule": "!has(self.kvTransfer) || has(self.prefill)",
        "fieldPath": ".kvTransfer",
        "message": "KV moves from a prefill role: add spec.prefill, or remove spec.kvTransfer",
    },
    {
        "rule": "!has(self.rollout.maxSurge) || self.rollout.maxSurge > 0 "
        "|| self.rollout.maxUnavailable > 0",
        "fieldPath": ".rollout",
        "message": "no instance could be replaced: raise maxSurge or maxUnavailable",
    },
]


def _structural(schema: Object, definitions: Object) -> Object:
    """pydantic's JSON Schema in the subset that Kubernetes takes."""
    schema = dict(schema)
    if choices := schema.pop("anyOf", None):
        kinds = [choice for choice in choices if choice.get("type") != "null"]
        either = {"x-kubernetes-preserve-unknown-fields": True}
        return _structural((kinds[0] if len(kinds) == 1 else either) | schema, definitions)
    if reference := schema.pop("$ref", None):
        return _structural(definitions[reference.rpartition("/")[2]] | schema, definitions)
    schema.pop("title", None)
    if schema.get("default", "") is None:
        del schema["default"]
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if "exclusiveMinimum" in schema:
        schema["minimum"], schema["exclusiveMinimum"] = schema["exclusiveMinimum"], True
    others = schema.pop("additionalProperties", False)
    if others is True:
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        schema["additionalProperties"] = _structural(others, definitions)
    if "items" in schema:
        schema["items"] = _structural(schema["items"], definitions)
    if "properties" in schema:
        required = schema.get("required", ())
        schema["properties"] = {
            name: _structural(field, definitions)
            # CEL rules can then read a nested default without testing for its parent.
            | ({"default": {}} if "$ref" in field and name not in required else {})
            for name, field in schema["properties"].items()
        }
    return schema


def schema_of(model: type[Model], description: str) -> Object:
    schema = model.model_json_schema()
    return _structural(
        schema | {"description": description, "$defs": None}, schema.get("$defs", {})
    )


def _without(schema: Any, *keys: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: _without(value, *keys) for key, value in schema.items() if key not in keys}


def _column(name: str, path: str, kind: str = "string", *, wide: bool = False) -> Object:
    return {"name": name, "type": kind, "jsonPath": path, **({"priority": 1} if wide else {})}


def _definition(
    kind: str, short_name: str, root: Object, subresources: Object, columns: list[Object]
) -> Object:
    group, _, version = API_VERSION.partition("/")
    plural = f"{kind.lower()}s"
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "additionalPrinterColumns": [
            *columns,
            _column("Age", ".metadata.creationTimestamp", "date"),
        ],
        "schema": {
            "openAPIV3Schema": _without({"type": "object", "required": ["spec"], **root}, "$defs")
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": plural,
                "singular": kind.lower(),
                "shortNames": [short_name],
                "categories": ["all"],
            },
            "versions": [served],
        },
    }


def _status(model: type[Model]) -> Object:
    status: Object = _without(schema_of(model, "What the operator found and did."), "default")
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    return status


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _service() -> Object:
    spec = schema_of(Spec, "What to serve, and how to spread it over Ascend NPUs.")
    status = _status(Status)
    root = {
        "description": "A language model on Huawei Ascend NPUs, with an OpenAI-compatible API.",
        "properties": {"spec": spec | {"x-kubernetes-validations": _SPEC_RULES}, "status": status},
        "x-kubernetes-validations": [_SERVICE_NAME_RULE],
    }
    columns = [
        _column("Ready", _condition("Ready", "status")),
        _column("Accepted", _condition("Accepted", "status")),
        _column("Prefill", ".status.prefill"),
        _column("Decode", ".status.decode"),
        _column("Reason", _condition("Ready", "reason")),
        _column("Rollout", _condition("RolledOut", "reason")),
        _column("Model", ".spec.model.uri", wide=True),
        _column("Message", _condition("Ready", "message"), wide=True),
    ]
    return _definition(SERVICE_KIND, "ais", root, {}, columns)


def _role() -> Object:
    root = {
        "description": "The prefill or decode role of an AscendInferenceService, for autoscalers "
        "and kubectl scale. The operator creates it.",
        "properties": {
            "spec": schema_of(RoleSpec, "How many instances are asked for."),
            "status": schema_of(RoleStatus, "How many instances there are."),
        },
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    columns = [
        _column("Asked", ".spec.replicas", "integer"),
        _column("Current", ".status.replicas", "integer"),
        _column("Ready", ".status.readyReplicas", "integer"),
    ]
    return _definition(ROLE_KIND, "air", root, {"scale": scale}, columns)


def _gateway() -> Object:
    root = {
        "description": "One address for many AscendInferenceServices and many tenants.",
        "properties": {
            "spec": schema_of(GatewaySpec, "Which models it serves, and to whom."),
            "status": _status(GatewayStatus),
        },
        "x-kubernetes-validations": [_SERVICE_NAME_RULE],
    }
    columns = [
        _column("Ready", _condition("Ready", "status")),
        _column("Accepted", _condition("Accepted", "status")),
        _column("Pods", ".status.pods"),
        _column("Models", _condition("ModelsResolved", "reason")),
        _column("Rollout", _condition("RolledOut", "reason")),
        _column("URL", ".status.url", wide=True),
    ]
    return _definition(GATEWAY_KIND, "aig", root, {}, columns)


def definitions() -> list[Object]:
    return [_service(), _role(), _gateway()]
