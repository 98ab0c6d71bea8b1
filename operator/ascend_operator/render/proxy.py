"""What routers and gateways have in common: their pod, Deployment, account and Service."""

from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import RouterService
from ascend_operator.plan import ports
from ascend_operator.render import common

_RBAC = "rbac.authorization.k8s.io"
_STOP_SECONDS = 15
# Such a pod is cheap to move, and Kubernetes would otherwise wait five minutes.
LEAVE_A_LOST_NODE: Final = [
    {
        "key": f"node.kubernetes.io/{state}",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 10,
    }
    for state in ("not-ready", "unreachable")
]


def named(api_version: str, kind: str, name: str, **body: object) -> Object:
    """An object, before it has a namespace and an owner."""
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def pod(
    program: str, flags: list[str], labels: Object, account: str, drain_seconds: int, site: Site
) -> Object:
    """A pod that runs one of the runtime's programs, in a container of the same name."""
    container = {
        "name": program,
        "image": site.operator_image,
        "command": ["python3", "-m", f"ascend_runtime.{program}"],
        "args": [
            *flags,
            f"--port={ports.ROUTER_HTTP}",
            f"--admin-port={ports.ROUTER_ADMIN}",
            f"--drain-seconds={drain_seconds}",
        ],
        "ports": [
            {"name": "http", "containerPort": ports.ROUTER_HTTP},
            {"name": "admin", "containerPort": ports.ROUTER_ADMIN},
        ],
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": "admin"},
            "periodSeconds": 2,
            "timeoutSeconds": 5,
        },
        "securityContext": common.UNPRIVILEGED_CONTAINER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }
    return {
        "metadata": {"labels": dict(labels)},
        "spec": {
            "serviceAccountName": account,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": drain_seconds + _STOP_SECONDS,
            "securityContext": common.UNPRIVILEGED_POD,
            "containers": [container],
            "tolerations": LEAVE_A_LOST_NODE,
            "topologySpreadConstraints": [spread],
            **common.pull_secrets(site),
        },
    }


def deployment(name: str, labels: Object, template: Object) -> Object:
    """It starts a new pod before it stops an old one."""
    spec = {
        "selector": {"matchLabels": labels},
        "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "revisionHistoryLimit": 1,
        "template": template,
    }
    return named("apps/v1", "Deployment", name, spec=spec)


def public_service(name: str, exposed: RouterService, labels: Object) -> Object:
    """The Service that clients use."""
    http = {"name": "http", "port": exposed.port, "targetPort": "http"}
    spec = {"type": exposed.type, "selector": labels, "ports": [http]}
    found = named("v1", "Service", name, spec=spec)
    found["metadata"]["annotations"] = exposed.annotations
    return found


def watching(resource: str, only: str | None = None) -> Object:
    """A Role's rule to list and watch a resource, or the one object of it that has this name."""
    rule = {"apiGroups": [""], "resources": [resource], "verbs": ["list", "watch"]}
    return rule | ({"resourceNames": [only]} if only else {})


def account(name: str, rules: list[Object]) -> list[Object]:
    """A ServiceAccount that has these rights."""
    return [
        named("v1", "ServiceAccount", name),
        named(f"{_RBAC}/v1", "Role", name, rules=rules),
        named(
            f"{_RBAC}/v1",
            "RoleBinding",
            name,
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name}],
        ),
    ]
