"""What a spec asks of each part of a service, apart from how it is spelled.

Identities and their hashes are stored in clusters, and a changed hash replaces pods. Fields at
their default are left out, so a field that is added later changes no hash.
"""

from dataclasses import dataclass
from typing import Any, Final, Self

from ascend_operator.api.base import Model, Object
from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.spec import FIRST_KV_CONNECTOR, KvTransfer, Spec
from ascend_operator.api.status import Controls
from ascend_operator.engines import args, images
from ascend_operator.engines.images import Image
from ascend_operator.engines.profile import (
    KV_FLAGS,
    KV_OPTIONS,
    REQUEST_FLAGS,
    EngineProfile,
    nearest,
)
from ascend_operator.facts import location
from ascend_operator.plan import names

# These change no pod, and take effect in place. Every other field is hashed.
CONTROL_FIELDS: Final = (
    "spec.decode.autoscale",
    "spec.decode.replicas",
    "spec.prefill.autoscale",
    "spec.prefill.replicas",
    "spec.repair",
    "spec.rollout",
    "spec.router.replicas",
    "spec.scaling",
    "spec.suspend",
)


def controls(spec: Spec) -> Controls:
    """The values of `CONTROL_FIELDS`, as status keeps them."""
    roles = spec.scaled_roles()
    autoscale = {name: role.autoscale for name, role in roles.items() if role.autoscale}
    return Controls(
        autoscale=autoscale or None,
        prefill_replicas=spec.prefill.replicas if spec.prefill else None,
        decode_replicas=spec.decode.replicas,
        router_replicas=spec.router.replicas,
        suspend=spec.suspend,
        rollout=spec.rollout,
        repair=spec.repair,
        scaling=spec.scaling,
    )


def without_controls(raw_spec: Object) -> Object:
    """A spec as it is written, less its `CONTROL_FIELDS`."""

    def kept(fields: Object, path: str) -> Object:
        return {
            key: kept(value, f"{path}.{key}") if path == "spec" and type(value) is dict else value
            for key, value in fields.items()
            if f"{path}.{key}" not in CONTROL_FIELDS
        }

    return kept(raw_spec, "spec")


def _non_default(model: Model, *ignored: str) -> Object:
    return model.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))


def _location(uri: str | None) -> Any:
    found = location.parse(uri or "")
    return found and [found.scheme, found.source, found.revision, found.path]


def model_files(spec: Spec) -> Object:
    """What decides the outcome of inspecting the model, and the default image that goes with it."""
    return {
        "accelerator": spec.accelerator,
        "uri": _location(spec.model.uri),
        "draftUri": _location(spec.model.draft_uri),
    }


def _engine(spec: Spec, role: str, profile: EngineProfile) -> Object:
    engine = spec.engines()[role]
    found = _non_default(engine, "replicas", "autoscale", "args", "env", "graph_mode", "dbo")
    found["graphMode"] = spec.graph_mode(role)
    found["args"] = args.settings(engine.args, profile)
    found["env"] = {
        variable.name: variable.value_from or variable.value or "" for variable in engine.env
    }
    if role == "decode" and spec.decode.dbo.enabled:
        found["dbo"] = _non_default(spec.decode.dbo)
    if found.get("maxLength") == spec.model.max_length:
        found.pop("maxLength", None)
    return found


def _model(service: str, spec: Spec) -> Object:
    model = spec.model
    found = _non_default(model, "adapters", "media_hosts") | {
        "servedName": model.served_name or service,
        "uri": _location(model.uri),
        "draftUri": _location(model.draft_uri),
    }
    if model.adapters:
        found["adapters"] = {adapter.name: _location(adapter.uri) for adapter in model.adapters}
    return found


def _runtime(spec: Spec, default_image: Image, image: Image) -> Object:
    found = _non_default(spec.runtime, "release") | {"modelRunner": spec.model_runner}
    # The release is left out where it goes without saying, so writing it down restarts nothing.
    named = spec.runtime.image
    implied = Image.named(named, images.FIRST_RELEASE) if named else default_image
    if image.release != implied.release:
        found["release"] = image.release
    return found


def _kv_transfer(spec: Spec) -> Object | None:
    """What both roles write into their connector's configuration."""
    if spec.prefill is None:
        return None
    sides = {"prefill": spec.prefill.parallelism, "decode": spec.decode.parallelism}
    return {
        "connector": spec.kv_connector,
        "extraConfig": (spec.kv_transfer or KvTransfer()).extra_config,
        **{side: [sizes.data, sizes.tensor, sizes.pipeline] for side, sizes in sides.items()},
    }


def _kv_settings(settings: Object) -> Object:
    """The flags and options that decide a prompt's tokens, or their KV cache."""
    found = {f: value for f, value in settings.items() if f in KV_FLAGS or f in REQUEST_FLAGS}
    if isinstance(options := settings.get("--additional-config"), dict):
        found |= {key: options[key] for key in KV_OPTIONS if key in options}
    return found


@dataclass(frozen=True)
class Identity:
    """All that a service's pods are made from. Keys are the manifest's."""

    # The profile that read the flags. Only identities under one profile can be compared.
    profile: EngineProfile
    # What the service runs if its spec names no image and no release, and what it does run.
    default_image: Image
    image: Image
    # For one prefill and one decode instance.
    roles: dict[str, Object]
    router: Object

    @classmethod
    def of(
        cls, service: str, spec: Spec, profile: EngineProfile, default_image: Image, image: Image
    ) -> Self:
        shared = {
            "accelerator": spec.accelerator,
            "pool": spec.pool or spec.accelerator.lower(),
            "model": _model(service, spec),
            "runtime": _runtime(spec, default_image, image),
            "timeouts": _non_default(spec.timeouts),
            "topologyKey": spec.topology_key,
            "kvTransfer": _kv_transfer(spec),
        }
        engines = spec.engines()
        roles = {
            role: shared | {name: _engine(spec, name, profile) for name in parts if name in engines}
            for role, parts in INSTANCE_ROLES.items()
            if role in engines
        }
        if spec.kv_pool:
            # Its default counts too: the field's presence is what turns the pool on.
            roles[spec.prompt_role]["kvPool"] = spec.kv_pool.dump()
        router = {
            "router": _non_default(spec.router, "replicas"),
            "timeouts": {"drainSeconds": spec.timeouts.drain_seconds},
        }
        if spec.model.media_hosts:
            # Routers fetch the media, so this field replaces no engine.
            router["model"] = {"mediaHosts": sorted(set(spec.model.media_hosts))}
        return cls(profile, default_image, image, roles, router)

    def has_model_of(self, spec: Spec) -> bool:
        """Whether the model's facts and the default image hold for `spec` too."""
        decode = self.roles["decode"]
        own = {key: decode["model"][key] for key in ("uri", "draftUri")}
        return model_files(spec) == {"accelerator": decode["accelerator"], **own}

    def kept_image(self, spec: Spec) -> Image | None:
        """The image that runs, with its release, unless `spec` moves the service from it."""
        named = self.roles["decode"]["runtime"].get("image")
        if named or spec.runtime.image:
            return self.image if named == spec.runtime.image else None
        is_kept = self.has_model_of(spec) and spec.runtime.release == self.image.release
        return self.image if is_kept else None

    def edited(self, service: str, spec: Spec) -> Self:
        """The identity of an edit, for comparing with this one where the site is not known."""
        default = self.default_image
        image = images.choose(
            spec.runtime,
            spec.accelerator,
            default=default,
            chart_image=default.reference,
            kept=self.kept_image(spec),
        )
        spec = with_connector(spec, image, self)
        return self.of(service, spec, self.profile, default, image)

    @property
    def kv_layout(self) -> list[Any] | None:
        """What prefill and decode instances on one image must share to serve a request together."""
        if "prefill" not in self.roles:
            return None
        shared = self.roles["decode"]
        sides = [self.roles[role][role] for role in ("prefill", "decode")]
        return [
            shared["accelerator"],
            {k: value for k, value in shared["model"].items() if k not in ("tokenSecret", "cache")},
            shared["runtime"]["modelRunner"],
            shared["kvTransfer"],
            [
                {key: size for key, size in side.get("parallelism", {}).items() if key != "expert"}
                for side in sides
            ],
            [_kv_settings(side["args"]) for side in sides],
        ]

    def revision_hash(self, waive: list[str]) -> str:
        """The hash in the name of the ControllerRevision."""
        return names.digest([self.roles, self.router, sorted(set(waive))])


def with_connector(spec: Spec, image: Image, running: Identity | None) -> Spec:
    """The spec with its release's default KV connector, if it leaves the choice open.

    A service that runs the first connector keeps it for as long as it keeps its image.
    """
    transfer = spec.kv_transfer or KvTransfer()
    default = nearest(image.release).behaviour.kv_connector
    if (
        transfer.connector
        or spec.kv_connector != FIRST_KV_CONNECTOR
        or spec.kv_connector == default
    ):
        return spec
    runs = running.roles["decode"]["kvTransfer"] if running and running.image == image else None
    is_kept = runs and runs["connector"] == FIRST_KV_CONNECTOR
    chosen = {"connector": FIRST_KV_CONNECTOR if is_kept else default}
    return spec.model_copy(update={"kv_transfer": transfer.model_copy(update=chosen)})


def differences(old: Any, new: Any, path: str = "spec") -> list[str]:
    """The fields in which two parts of an identity differ."""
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
