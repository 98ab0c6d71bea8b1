"""What a spec means for each part of a service, apart from how it is written.

Hashes of these are stored in clusters. Fields at their default are left out,
so a field added later changes no hash.
"""

from typing import Any

from ascend_operator.api.base import Model, Object
from ascend_operator.api.spec import KvTransfer, Spec
from ascend_operator.api.status import Controls
from ascend_operator.facts import engine_args, location
from ascend_operator.plan import layout, names


def _set(model: Model, *ignored: str) -> Object:
    return model.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))


def _engine(spec: Spec, role: str) -> Object:
    engine = spec.engines()[role]
    found = _set(engine, "replicas", "args", "env", "graph_mode", "dbo")
    found["graphMode"] = spec.graph_mode(role)
    found["args"] = engine_args.settings(engine.args)
    found["env"] = {
        variable.name: variable.value_from or variable.value or "" for variable in engine.env
    }
    if role == "decode" and spec.decode.dbo.enabled:
        found["dbo"] = _set(spec.decode.dbo)
    return found


def _where(uri: str | None) -> Any:
    found = location.parse(uri or "")
    return found and [found.scheme, found.source, found.revision, found.path]


def model_files(spec: Spec) -> Object:
    """What decides the outcome of inspecting the model, and the default image that goes with it."""
    return {
        "accelerator": spec.accelerator,
        "uri": _where(spec.model.uri),
        "draftUri": _where(spec.model.draft_uri),
    }


def _shared(service: str, spec: Spec) -> Object:
    model = _set(spec.model, "uri", "draft_uri") | {"servedName": spec.model.served_name or service}
    return {
        "accelerator": spec.accelerator,
        "pool": spec.pool or spec.accelerator.lower(),
        "model": model | {"uri": _where(spec.model.uri), "draftUri": _where(spec.model.draft_uri)},
        "runtime": _set(spec.runtime, "model_runner") | {"modelRunner": spec.model_runner},
        "timeouts": _set(spec.timeouts),
        "topologyKey": spec.topology_key,
    }


def _hand_over(spec: Spec) -> Object | None:
    """What both sides write into their connector's configuration."""
    if spec.prefill is None:
        return None
    sides = {"prefill": spec.prefill.parallelism, "decode": spec.decode.parallelism}
    return {
        "connector": spec.kv_connector,
        "extraConfig": (spec.kv_transfer or KvTransfer()).extra_config,
        **{side: [shape.data, shape.tensor, shape.pipeline] for side, shape in sides.items()},
    }


def of_role(service: str, spec: Spec, role: str) -> Object:
    """All that one prefill or decode instance is made from. Keys are the manifest's."""
    present = [name for name in layout.INSTANCE_ROLES[role] if name in spec.engines()]
    return {
        **_shared(service, spec),
        "kvTransfer": _hand_over(spec),
        **{name: _engine(spec, name) for name in present},
    }


def of_router(spec: Spec) -> Object:
    return {
        "router": _set(spec.router, "replicas"),
        "timeouts": {"drainSeconds": spec.timeouts.drain_seconds},
    }


def scalable_roles(spec: Spec) -> list[str]:
    return [role for role in layout.INSTANCE_ROLES if role in spec.engines()]


def revision_hash(service: str, spec: Spec) -> str:
    parts = {role: of_role(service, spec, role) for role in scalable_roles(spec)}
    return names.digest([parts, of_router(spec), sorted(set(spec.waive))])


# Flags that change the KV cache's layout or content, or how a prompt becomes tokens.
_KV_FLAGS = (
    "--attention-config",
    "--block-size",
    "--chat-template",
    "--hf-overrides",
    "--kv-cache-dtype",
    "--mm-processor-kwargs",
    "--speculative-config",
    "--tokenizer",
    "--tokenizer-mode",
)


def pairing(service: str, spec: Spec) -> str | None:
    """Equal for prefill and decode instances that, on one image, can serve a request together."""
    if spec.prefill is None:
        return None
    shared = _shared(service, spec)
    flags = [
        {
            flag: value
            for flag, value in engine_args.settings(side.args).items()
            if flag in _KV_FLAGS
        }
        for side in (spec.prefill, spec.decode)
    ]
    shapes = [_set(side.parallelism, "expert") for side in (spec.prefill, spec.decode)]
    model = {key: value for key, value in shared["model"].items() if key != "tokenSecret"}
    return names.digest(
        [spec.accelerator, model, spec.model_runner, _hand_over(spec), shapes, flags]
    )


def controls(spec: Spec) -> Controls:
    return Controls(
        prefill_replicas=spec.prefill.replicas if spec.prefill else None,
        decode_replicas=spec.decode.replicas,
        router_replicas=spec.router.replicas,
        suspend=spec.suspend,
        rollout=spec.rollout,
        repair=spec.repair,
        scaling=spec.scaling,
    )


def differences(old: Any, new: Any, path: str = "spec") -> list[str]:
    """The fields in which two meanings differ."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [path]
    return [
        field
        for key in sorted(old.keys() | new.keys())
        for field in differences(
            old.get(key),
            new.get(key),
            f"{path}[{key}]" if path.endswith(("args", "env")) else f"{path}.{key}",
        )
    ]
