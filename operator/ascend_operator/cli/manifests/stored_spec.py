"""Writes the spec that a stored revision was made from.

The revisions of 0.1.0 keep only what their spec meant, so theirs is written from that. Either way,
a comparison then proves that nothing was lost.
"""

from typing import Any

import orjson

from ascend_operator.admission import edits
from ascend_operator.api.base import Object
from ascend_operator.api.spec import FIRST_KV_CONNECTOR
from ascend_operator.api.status import Controls
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import drafts
from ascend_operator.engines import args
from ascend_operator.engines.profile import EngineProfile
from ascend_operator.facts.location import Location
from ascend_operator.plan import names
from ascend_operator.plan.identity import Identity
from ascend_operator.render.revision import Revision


def _present(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}


def _uri(stored: list[Any] | None) -> str | None:
    if not stored:
        return None
    where = Location(*stored)
    path = f"/{where.path}" if where.path not in ("", ".") else ""
    return f"{where.scheme}://{where.source}{path}{f'@{where.revision}' if where.revision else ''}"


def _model(service: str, stored: Object) -> Object:
    model = {"uri": None} | stored | {key: _uri(stored[key]) for key in ("uri", "draftUri")}
    model["adapters"] = [
        {"name": n, "uri": _uri(at)} for n, at in stored.get("adapters", {}).items()
    ]
    return _present(model | ({"servedName": None} if model["servedName"] == service else {}))


def _role(stored: Object, usual_graph_mode: str, written: Object, profile: EngineProfile) -> Object:
    role, words = dict(stored), written.get("args", [])
    # Flags that do not change keep the user's spelling.
    unchanged = args.settings(words, profile) == stored["args"]
    role["args"] = words if unchanged else drafts.flag_words(stored["args"], profile)
    role["env"] = [
        {"name": name, "valueFrom" if isinstance(value, dict) else "value": value}
        for name, value in stored["env"].items()
    ]
    return _present(role | ({"graphMode": None} if role["graphMode"] == usual_graph_mode else {}))


def _rebuilt(service: str, stored: Identity, live: Object) -> Object:
    """Defaults are left out: a later `kubectl apply` would not remove them."""
    spec = stored.roles.get("prefill", {}) | stored.roles["decode"]
    has_ffn = "ffn" in spec
    needs_v2 = has_ffn or spec["runtime"].get("sampler") == "AscendC"
    spec["model"] = _model(service, spec["model"] | stored.router.get("model", {}))
    if spec["pool"] == spec["accelerator"].lower():
        del spec["pool"]
    spec["runtime"] = _present(spec["runtime"] | ({"modelRunner": None} if needs_v2 else {}))
    if transfer := spec["kvTransfer"]:
        # Where the default depends on what the service runs, only a name brings it back.
        is_only_default = stored.profile.behaviour.kv_connector == FIRST_KV_CONNECTOR
        modes: dict[str, Object] = {"MooncakeD2RHConnectorV1": {"mode": "D2H"}}
        modes |= {FIRST_KV_CONNECTOR: {}} if is_only_default else {}
        chosen = modes.get(transfer["connector"], {"connector": transfer["connector"]})
        spec["kvTransfer"] = _present(chosen | {"extraConfig": transfer["extraConfig"]})
    decode_mode = "Eager" if has_ffn else "FullDecodeOnly"
    usual = {"prefill": "Eager", "decode": decode_mode, "ffn": spec["decode"]["graphMode"]}
    roles = {
        role: _role(spec.pop(role), mode, live.get(role) or {}, stored.profile)
        for role, mode in usual.items()
        if role in spec
    }
    first = {key: spec[key] for key in ("accelerator", "model")}
    return _present(first | spec | {"router": stored.router["router"]}) | roles


def with_controls(spec: Object, controls: Controls) -> Object:
    """Add the fields that change no pod, which no revision holds."""
    given = controls.model_dump(mode="json", exclude_defaults=True)
    spec = dict(spec)
    for part in ("prefill", "decode", "router"):
        replicas = given.pop(f"{part}Replicas", None)
        if replicas is not None and (part in spec or part == "router"):
            spec[part] = {"replicas": replicas} | spec.get(part, {})
    for role, bounds in given.pop("autoscale", {}).items():
        if role in spec:
            spec[role] = {"autoscale": bounds} | spec[role]
    if "prefill" not in spec:
        for ratio in ("minPrefillPerDecode", "maxPrefillPerDecode"):
            given.get("scaling", {}).pop(ratio, None)
        if not given.get("scaling"):
            given.pop("scaling", None)
    return spec | given


def with_access(spec: Object, in_force: Revision, live: Object) -> Object:
    """Keep who may reach the routers, and what they may fetch, as `in_force` has it.

    Only the router fields that are named here come from `spec`, so a new one is kept by default.
    Keys are never dropped: those of the `live` spec win, and `spec` may bring some back.
    """
    front = in_force.identity().router
    now, then = front["router"], spec.get("router", {})
    router = now | {field: then.get(field) for field in ("replicas", "podTemplate", "limits")}
    router["service"] = _present(
        now.get("service", {}) | {"port": then.get("service", {}).get("port")}
    )
    keys = (found.get("apiKeySecret") for found in (live.get("router", {}), now, then))
    router["apiKeySecret"] = next(filter(None, keys), None)
    if router["apiKeySecret"] and "apiKeySecret" not in now:
        router["allowAnonymous"] = None
    model = spec["model"] | {"mediaHosts": front.get("model", {}).get("mediaHosts")}
    others = {key: part for key, part in spec.items() if key != "router"}
    return others | _present({"model": _present(model), "router": _present(router)})


def of(service: str, revision: Revision, live: Object) -> Object:
    """The hashed fields of a revision. `live` is the service's present spec."""
    stored = revision.identity()
    spec: Object = orjson.loads(revision.spec) if revision.spec else _rebuilt(service, stored, live)
    parsed = edits.parsed(spec)
    again = parsed and stored.edited(service, parsed)
    if not again or (again.roles, again.router) != (stored.roles, stored.router):
        raise CommandError(
            f"This aisctl cannot write the spec of revision {revision.name}. "
            "Use the aisctl of the operator's release, or apply the earlier manifest."
        )
    if revision.spec:
        return spec
    # An earlier release stored its waivers only as part of the revision's name.
    guesses = (list(revision.waive), live.get("waive", []))
    matching = (w for w in guesses if names.child(service, again.revision_hash(w)) == revision.name)
    waive = next(matching, guesses[1])
    return spec | ({"waive": waive} if waive else {})
