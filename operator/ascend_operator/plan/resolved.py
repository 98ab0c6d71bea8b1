"""One service, read once: its spec with its pool, engine release, model and parsed arguments.

The rules judge this, and the pods are rendered from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ascend_operator.api.base import Object
from ascend_operator.api.roles import ROLES, RoleKind
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Engine, ModelCache, Parallelism, Spec
from ascend_operator.engines import args, connectors, images, values
from ascend_operator.engines.images import Image
from ascend_operator.engines.profile import SHARED_WITH_FFN, EngineProfile, nearest
from ascend_operator.facts import model_config
from ascend_operator.facts.model import ModelFacts, Shape
from ascend_operator.facts.pools import NodePool, pool_of
from ascend_operator.plan.identity import Identity, with_connector


@dataclass(frozen=True)
class ResolvedRole:
    """The prefill, decode or FFN role, with its arguments as the engine will read them."""

    name: str
    engine: Engine
    profile: EngineProfile
    arguments: list[args.Argument]
    settings: Object
    # The environment variables that have a literal value.
    variables: dict[str, str]
    # With the role's --hf-overrides. Empty while the model is unknown.
    shape: Shape

    @property
    def kind(self) -> RoleKind:
        return ROLES[self.name]

    @property
    def layout(self) -> Parallelism:
        return self.engine.parallelism

    @property
    def layout_field(self) -> str:
        return f"spec.{self.name}.parallelism"

    @property
    def speculation(self) -> Object | None:
        return args.speculation(self.settings)

    def field(self, *flags: str) -> str:
        """Where one of these flags is written."""
        places = (f"[{found.position}]" for found in self.arguments if found.name in flags)
        return f"spec.{self.name}.args{next(places, '')}"

    def count(self, flag: str) -> int | None:
        value = self.settings.get(flag)
        return value if type(value) is int and value > 0 else None

    def key(self, flag: str, path: str) -> Any:
        return args.key(self.settings, flag, path)

    def option(self, path: str) -> Any:
        return args.option(self.settings, path)

    def is_on(self, path: str) -> bool:
        return values.is_true(self.option(path))

    def fine_grained(self, part: str) -> int:
        size = self.option(f"finegrained_tp_config.{part}_tensor_parallel_size")
        return values.as_integer(size) or 0

    @property
    def asks_for_sequence_parallelism(self) -> bool:
        by_variable = values.is_true(self.variables.get("VLLM_ASCEND_ENABLE_FLASHCOMM1"))
        return by_variable or self.is_on("enable_flashcomm1") or self.is_on("enable_dsa_cp")


def _template_variables(template: Object) -> dict[str, str]:
    """The literal variables of a podTemplate's engine container. No rule has checked its shape."""

    def items(holder: object, key: str) -> list[Object]:
        found = holder.get(key) if isinstance(holder, dict) else None
        return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []

    return {
        variable["name"]: variable["value"]
        for container in items(template.get("spec"), "containers")
        if container.get("name") == "engine"
        for variable in items(container, "env")
        if isinstance(variable.get("name"), str) and isinstance(variable.get("value"), str)
    }


def _role(name: str, spec: Spec, profile: EngineProfile, facts: ModelFacts | None) -> ResolvedRole:
    engine = spec.engines()[name]
    inherited = args.settings(spec.decode.args, profile) if name == "ffn" else {}
    settings = {flag: value for flag, value in inherited.items() if flag in SHARED_WITH_FFN}
    settings |= args.settings(engine.args, profile)
    # A rule on arguments reports these; the others need not guard against them.
    settings = {k: v for k, v in settings.items() if not values.unstorable(v, k)}
    settings = {k: v for k, v in settings.items() if not args.is_unset(k, v, profile)}
    shape = facts.shape if facts else Shape()
    if facts and isinstance(overrides := settings.get("--hf-overrides"), dict):
        shape = model_config.overridden(shape, overrides)
    variables = {item.name: item.value for item in engine.env if item.value is not None}
    variables |= _template_variables(engine.pod_template)
    arguments = args.split(engine.args, profile)
    return ResolvedRole(name, engine, profile, arguments, settings, variables, shape)


@dataclass(frozen=True)
class ResolvedService:
    """A spec, with all that the site, the engine release and the model's files add to it."""

    name: str
    spec: Spec
    site: Site
    # The accelerator's default pool stands in for one that the site lacks, which a rule refuses.
    pool: NodePool
    # Its reference is empty if the site has none for this accelerator.
    default_image: Image
    engine_image: Image
    profile: EngineProfile
    # None until the model has been inspected.
    facts: ModelFacts | None
    roles: dict[str, ResolvedRole]
    # What the service runs now, if this spec is an edit.
    running: Identity | None

    @classmethod
    def of(
        cls,
        name: str,
        spec: Spec,
        site: Site,
        facts: ModelFacts | None,
        running: Identity | None = None,
    ) -> Self:
        pool = pool_of(spec, site) or pool_of(spec.model_copy(update={"pool": None}), site)
        assert pool is not None
        chart_image = site.runtime_images.get(spec.accelerator, "")
        # A new default in the chart must not replace the pods of a model that already runs.
        has_model = running is not None and running.has_model_of(spec)
        default = running.default_image if running and has_model else Image.named(chart_image)
        kept = running.kept_image(spec) if running else None
        image = images.choose(
            spec.runtime, spec.accelerator, default=default, chart_image=chart_image, kept=kept
        )
        profile, spec = nearest(image.release), with_connector(spec, image, running)
        roles = {role: _role(role, spec, profile, facts) for role in spec.engines()}
        return cls(name, spec, site, pool, default, image, profile, facts, roles, running)

    @property
    def image(self) -> str:
        return self.engine_image.reference

    @property
    def release(self) -> str:
        return self.engine_image.release

    @cached_property
    def identity(self) -> Identity:
        """While the image stays, an edit is hashed with the profile that it was stored under."""
        running, profile = self.running, self.profile
        if running and running.image == self.engine_image and running.has_model_of(self.spec):
            profile = running.profile
        return Identity.of(self.name, self.spec, profile, self.default_image, self.engine_image)

    @property
    def kv_connector(self) -> connectors.KvConnector | None:
        """None without a prefill role."""
        return connectors.kv_connector(self.spec.kv_connector) if self.spec.prefill else None

    @property
    def model_cache(self) -> ModelCache | None:
        return self.spec.model.cache or self.pool.model_cache

    @property
    def shape(self) -> Shape:
        return self.roles["decode"].shape

    @property
    def quantization(self) -> str | None:
        """The method that the engine ends up with."""
        detected = "ascend" if self.facts and self.facts.model_slim else None
        return self.spec.model.quantization or self.shape.quantization or detected

    def holds_experts(self, role: ResolvedRole) -> bool:
        """Whether this role loads expert and FFN weights."""
        return role.name != "decode" or self.spec.ffn is None

    def with_layouts(self, layouts: Mapping[str, Parallelism]) -> Self:
        """The same service with other parallelism, to try a layout."""
        engines = {
            name: self.roles[name].engine.model_copy(update={"parallelism": layout})
            for name, layout in layouts.items()
        }
        changed = {name: replace(self.roles[name], engine=engines[name]) for name in engines}
        return replace(self, spec=self.spec.model_copy(update=engines), roles=self.roles | changed)
