"""Which nodes an engine pod may take, and which other pods it must stay near."""

from ascend_operator.api.base import Object
from ascend_operator.facts import volcano
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.pools import SUPERPOD_LABEL
from ascend_operator.plan import layout
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import common
from ascend_runtime import contract

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def _may_straddle_superpods(service: ResolvedService) -> bool:
    """Whether the chip needs an expert group in one superpod, and no setting sees to that."""
    pool = service.pool
    by_policy = pool.volcano and volcano.keeps_in_one_superpod(pool.policy)
    is_kept = by_policy or pool.topology_key or service.spec.topology_key
    return CHIPS[pool.accelerator].experts_share_superpod and not is_kept


def _add_affinity(pod_spec: Object, kind: str, term: Object) -> None:
    affinity = pod_spec.setdefault("affinity", {}).setdefault("podAffinity", {})
    affinity.setdefault(kind, []).append(term)


def _with_engines(service: str, topology_key: str) -> Object:
    engines = {"key": contract.INSTANCE_LABEL, "operator": "Exists"}
    selector = {"matchLabels": common.labels(service), "matchExpressions": [engines]}
    return {"topologyKey": topology_key, "labelSelector": selector}


def _with_own_instance(service: str, topology_key: str) -> Object:
    # Each start of an instance has an epoch of its own, which `fill_in_epoch` writes here.
    return _with_engines(service, topology_key) | {"matchLabelKeys": [contract.EPOCH_LABEL]}


def constrain(pod_spec: Object, service: ResolvedService, instance: list[layout.Member]) -> None:
    """Add the pool's nodes and the topology rules to a pod that holds the user's template."""
    common.keep_within(pod_spec, service.pool)
    if key := service.spec.topology_key:
        _add_affinity(pod_spec, _REQUIRED, _with_engines(service.name, key))
    if len(instance) == 1:
        return
    if key := service.pool.topology_key:
        _add_affinity(pod_spec, _REQUIRED, _with_own_instance(service.name, key))
    elif _may_straddle_superpods(service):
        # A required term rules out every node that lacks the label, so the controller adds one
        # only when it has seen the nodes.
        term = _with_own_instance(service.name, SUPERPOD_LABEL)
        _add_affinity(pod_spec, _PREFERRED, {"weight": 100, "podAffinityTerm": term})


def _terms(pod_spec: Object) -> list[Object]:
    affinity = pod_spec.get("affinity", {}).get("podAffinity", {})
    preferred = (each["podAffinityTerm"] for each in affinity.get(_PREFERRED, ()))
    return [*affinity.get(_REQUIRED, ()), *preferred]


def fill_in_epoch(pod_spec: Object, epoch: int) -> None:
    """Kubernetes before 1.31 drops `matchLabelKeys`, and would keep all instances together."""
    for term in _terms(pod_spec):
        if term.get("matchLabelKeys") == [contract.EPOCH_LABEL]:
            del term["matchLabelKeys"]
            labels = term.setdefault("labelSelector", {}).setdefault("matchLabels", {})
            labels[contract.EPOCH_LABEL] = str(epoch)


def prefers_one_superpod(pod_spec: Object) -> bool:
    """Whether `constrain` found no setting that keeps the pod's instance in one superpod."""
    preferred = pod_spec.get("affinity", {}).get("podAffinity", {}).get(_PREFERRED, ())
    return any(each["podAffinityTerm"]["topologyKey"] == SUPERPOD_LABEL for each in preferred)


def require_one_superpod(pods: list[Object]) -> None:
    """Keep these pods, which are of one epoch, in the superpod of whichever is placed first."""
    labels = pods[0]["metadata"]["labels"]
    roles = sorted({pod["metadata"]["labels"][contract.ROLE_LABEL] for pod in pods})
    selector = {
        "matchLabels": {key: labels[key] for key in (contract.SERVICE_LABEL, contract.EPOCH_LABEL)},
        "matchExpressions": [{"key": contract.ROLE_LABEL, "operator": "In", "values": roles}],
    }
    term = {"topologyKey": SUPERPOD_LABEL, "labelSelector": selector}
    for pod in pods:
        _add_affinity(pod["spec"], _REQUIRED, term)
