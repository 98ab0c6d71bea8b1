"""The small pod, without NPUs, that reads a model's own files."""

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts.model import ModelFacts
from ascend_operator.facts.pools import NodePool
from ascend_operator.plan import command, identity, names, sources
from ascend_operator.render import common
from ascend_operator.render.merge import merge

_DEADLINE_SECONDS = 600


def _argument(uri: str, source: sources.Source | None) -> str:
    assert source is not None
    return command.escape(uri if source.location.on_hub else source.path)


def pod(service: str, spec: Spec, pool: NodePool, site: Site) -> Object:
    """Render the pod. Its name changes with all that could change its answer."""
    volumes, mounts, variables = common.model_access(spec, site)
    arguments = [f"--model={_argument(spec.model.uri, sources.model(spec))}"]
    if spec.model.draft_uri:
        arguments.append(f"--draft={_argument(spec.model.draft_uri, sources.draft(spec))}")
    arguments += [f"--adapter={uri}" for uri in sources.hub_adapters(spec)]
    # The inspector's messages name a folder as the user wrote it.
    uris = {"model": spec.model.uri, "draft": spec.model.draft_uri}
    written = [f"--{name}-uri={command.escape(uri)}" for name, uri in uris.items() if uri]
    inherited, own_variables = common.like_decode(spec)
    variables = merge(variables, own_variables, "env")
    container = {
        "name": "inspect",
        "image": site.operator_image,
        "command": ["python3", "-m", "ascend_operator.inspector"],
        "args": [*arguments, *written],
        "env": variables,
        "volumeMounts": mounts,
        "resources": {
            "requests": {"cpu": "100m", "memory": "128Mi"},
            # A quota may demand these. Parsing the largest index that is read takes the memory.
            "limits": {"cpu": "1", "memory": "2Gi"},
        },
        "securityContext": common.UNPRIVILEGED_CONTAINER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    ours = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "activeDeadlineSeconds": _DEADLINE_SECONDS,
        "securityContext": common.UNPRIVILEGED_POD,
        "containers": [container],
        "volumes": volumes,
        **common.pull_secrets(site),
    }
    pod_spec = merge(ours, inherited)
    if pod_spec["securityContext"].get("runAsUser") == 0:
        pod_spec["securityContext"]["runAsNonRoot"] = False
    # Only a node's own folder ties the pod to the pool; other models can be read anywhere.
    if any("hostPath" in volume for volume in volumes):
        common.keep_within(pod_spec, pool)
    elif pool.tolerations:
        pod_spec["tolerations"] = [*pod_spec.get("tolerations", ()), *pool.tolerations]
    metadata = {
        # The image is left out, so that an operator upgrade repeats no inspection.
        "name": names.child(
            service,
            f"inspect-{names.digest([pod_spec | {'containers': []}, arguments, variables], 6)}",
        ),
        "labels": {**common.labels(service), common.TASK_LABEL: "inspect"},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec}


def facts_in(report: str, spec: Spec) -> ModelFacts:
    """Read the pod's termination message. Raises ValueError if it is not whole."""
    facts, *commits = report.split("\n")
    pinned = dict(zip(sources.hub_adapters(spec), commits, strict=True))
    return ModelFacts.model_validate_json(facts).model_copy(
        update={"adapter_commits": pinned or None}
    )


def has_new_adapters(spec: Spec, running: identity.Identity, facts: ModelFacts) -> bool:
    """Whether an edit that keeps the model needs commits that `facts` lack.

    Adapters that 0.1.0 accepted have none, and get them only when an edit changes the adapters.
    """
    before, after = (each.roles["decode"]["model"] for each in (running, running.edited("", spec)))
    is_edited = before.get("adapters") != after.get("adapters")
    return is_edited and not set(sources.hub_adapters(spec)) <= set(facts.adapter_commits or ())


def with_adapters_of(fresh: ModelFacts, stored: ModelFacts) -> ModelFacts:
    """Whatever was pinned stays at its commit when an adapter is added."""
    kept = stored.adapter_commits or {}
    pinned = {uri: kept.get(uri, commit) for uri, commit in (fresh.adapter_commits or {}).items()}
    return stored.model_copy(update={"adapter_commits": pinned})
