"""What the rules look at: a spec with its pool, its model and each role's arguments, read once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ascend_operator.admission import json_values
from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Engine, Parallelism, Spec
from ascend_operator.facts import engine_args, model_config
from ascend_operator.facts.chips import NodePool, pool_of
from ascend_operator.facts.model import ModelFacts, Shape
from ascend_operator.plan.engine import SHARED_WITH_FFN


@dataclass(frozen=True)
class Role:
    name: str
    engine: Engine
    arguments: list[engine_args.Argument]
    settings: Object
    # Those with a literal value.
    variables: dict[str, str]
    # With the role's --hf-overrides. Empty while the model is unknown.
    shape: Shape

    @property
    def layout(self) -> Parallelism:
        return self.engine.parallelism

    @property
    def layout_field(self) -> str:
        return f"spec.{self.name}.parallelism"

    @property
    def speculation(self) -> Object | None:
        return engine_args.speculation(self.settings)

    def field(self, *flags: str) -> str:
        """Where one of these flags is written."""
        places = (f"[{found.position}]" for found in self.arguments if found.name in flags)
        return f"spec.{self.name}.args{next(places, '')}"

    def count(self, flag: str) -> int | None:
        value = self.settings.get(flag)
        return value if type(value) is int and value > 0 else None

    def key(self, flag: str, path: str) -> Any:
        """A dotted key of a JSON flag."""
        value = self.settings.get(flag)
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def option(self, path: str) -> Any:
        """A key of --additional-config. The scheduler's have two homes, and the nested one wins."""
        nested = self.key("--additional-config", f"scheduler_config.{path}")
        return self.key("--additional-config", path) if nested is None else nested

    def is_on(self, path: str) -> bool:
        return json_values.is_true(self.option(path))

    def fine_grained(self, part: str) -> int:
        size = self.option(f"finegrained_tp_config.{part}_tensor_parallel_size")
        return json_values.as_integer(size) or 0

    @property
    def asks_for_sequence_parallelism(self) -> bool:
        by_variable = json_values.is_true(self.variables.get("VLLM_ASCEND_ENABLE_FLASHCOMM1"))
        return by_variable or self.is_on("enable_flashcomm1") or self.is_on("enable_dsa_cp")


def _role(name: str, spec: Spec, facts: ModelFacts | None) -> Role:
    engine = spec.engines()[name]
    inherited = engine_args.settings(spec.decode.args) if name == "ffn" else {}
    settings = {flag: value for flag, value in inherited.items() if flag in SHARED_WITH_FFN}
    settings |= engine_args.settings(engine.args)
    # A rule on arguments reports these; the others need not guard against them.
    settings = {k: v for k, v in settings.items() if not json_values.unstorable(v, k)}
    shape = facts.shape if facts else Shape()
    if facts and isinstance(overrides := settings.get("--hf-overrides"), dict):
        shape = model_config.overridden(shape, overrides)
    variables = {item.name: item.value for item in engine.env if item.value is not None}
    return Role(name, engine, engine_args.split(engine.args), settings, variables, shape)


@dataclass(frozen=True)
class Service:
    name: str
    spec: Spec
    site: Site
    # None if the site has no such pool.
    pool: NodePool | None
    facts: ModelFacts | None
    roles: dict[str, Role]

    @classmethod
    def of(cls, name: str, spec: Spec, site: Site, facts: ModelFacts | None) -> Self:
        roles = {role: _role(role, spec, facts) for role in spec.engines()}
        return cls(name, spec, site, pool_of(spec, site), facts, roles)

    @property
    def shape(self) -> Shape:
        return self.roles["decode"].shape

    @property
    def quantization(self) -> str | None:
        """The method that the engine ends up with."""
        detected = "ascend" if self.facts and self.facts.model_slim else None
        return self.spec.model.quantization or self.shape.quantization or detected

    def holds_experts(self, role: Role) -> bool:
        """And the other FFN weights."""
        return role.name != "decode" or self.spec.ffn is None

    def with_layouts(self, layouts: Mapping[str, Parallelism]) -> Self:
        engines = {
            name: self.roles[name].engine.model_copy(update={"parallelism": layout})
            for name, layout in layouts.items()
        }
        changed = {name: replace(self.roles[name], engine=engines[name]) for name in engines}
        return replace(self, spec=self.spec.model_copy(update=engines), roles=self.roles | changed)
