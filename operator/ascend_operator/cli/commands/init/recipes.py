"""The published deployments that `init` starts from: the manifests in `examples/`."""

from pathlib import Path
from typing import Final

import ascend_operator
from ascend_operator.admission import topics
from ascend_operator.api.base import Object
from ascend_operator.cli.commands import explanation
from ascend_operator.cli.commands.init import sizing
from ascend_operator.cli.commands.init.request import Request, count, errors
from ascend_operator.cli.manifests import drafts, reading
from ascend_operator.engines import args
from ascend_operator.facts.model import Shape
from ascend_operator.facts.quantization import scheme_in_name
from ascend_operator.plan import hccl

# The examples for each model, by its architecture, layers and hidden size.
BY_MODEL: Final = {
    ("DeepseekV4ForCausalLM", 43, 4096): (
        *("deepseek-v4-flash", "deepseek-v4-flash-a2", "deepseek-v4-flash-1p1d"),
    ),
    ("GlmMoeDsaForCausalLM", 78, 6144): ("glm-5.2", "glm-5.2-1p1d"),
    ("Qwen3_5ForConditionalGeneration", 64, 5120): ("qwen3.5-27b",),
    ("Qwen3_5MoeForConditionalGeneration", 60, 4096): ("qwen3.5-397b", "qwen3.5-397b-1p1d"),
}
_SPECULATION = "--speculative-config"


def _folder() -> Path:
    """The copy in an installed package, or else the checkout's own."""
    package = Path(ascend_operator.__file__).parent
    bundled = package / "bundled" / "examples"
    return bundled if bundled.is_dir() else package.parents[1] / "examples"


def published_for(shape: Shape) -> dict[str, Object]:
    """The spec of each recipe for a model of this shape, by name."""
    names = BY_MODEL.get((shape.architecture or "", shape.layers or 0, shape.hidden or 0), ())
    return {name: reading.load(str(_folder() / f"{name}.yaml"))[0]["spec"] for name in names}


def _flags_of_its_checkpoint(published: str, ours: str) -> list[str]:
    """What a recipe sets for its own checkpoint's quantisation, where ours has another."""
    theirs, scheme = scheme_in_name(published) or "", scheme_in_name(ours) or ""
    unfit = (
        [] if theirs.removesuffix("C8") == scheme.removesuffix("C8") else ["--additional-config"]
    )
    if theirs.endswith("C8") and not scheme.endswith("C8"):
        unfit += ["--kv-cache-dtype", "--attention-config"]
    return unfit


def _without_small_buffers(spec: Object, request: Request) -> Object:
    """Drop a recipe's HCCL buffer where MC2 needs more, so that the operator derives it."""
    service = request.resolved(spec)
    for name, role in service.roles.items():
        given, needed = hccl.buffer_mib(role), hccl.mc2_buffer_mib(service, role)
        if given and needed and given < needed:
            others = [v for v in spec[name]["env"] if v["name"] != hccl.BUFFER_VARIABLE]
            spec = spec | {name: spec[name] | {"env": others}}
    return spec


def _adapted(recipe: Object, request: Request) -> tuple[Object, list[str]]:
    """A recipe for the user's checkpoint, and the flags that it loses by that."""
    published, model = recipe["model"], dict(request.base["model"])
    limit = request.facts.shape.longest_request or published["maxLength"]
    model["maxLength"] = request.max_length or min(published["maxLength"], limit)
    spec = request.base | {"model": model}
    spec |= {key: value for key, value in recipe.items() if key not in spec}
    unfit, lost = _flags_of_its_checkpoint(published["uri"], model["uri"]), []
    ours = request.flags.get(_SPECULATION)
    for name, role in request.resolved(spec).roles.items():
        methods = (each and args.speculation_method(each) for each in (role.speculation, ours))
        dropped = unfit if len(set(methods)) == 1 else [*unfit, _SPECULATION]
        given = args.settings(role.engine.args, role.profile)
        lost += [flag for flag in given if flag in dropped]
        kept = {flag: value for flag, value in given.items() if flag not in dropped}
        kept |= {flag: value for flag, value in request.flags.items() if flag not in kept}
        spec[name] = spec[name] | {"args": drafts.flag_words(kept, role.profile)}
    return _without_small_buffers(spec, request), list(dict.fromkeys(lost))


def fitting(request: Request, *, split: bool) -> Object | None:
    """The recipe for this model on this chip, if it suits the checkpoint and the nodes."""
    for name, recipe in published_for(request.facts.shape).items():
        # Another chip's flags and variables were tuned, or only work, there.
        if recipe["accelerator"] != request.base["accelerator"] or ("prefill" in recipe) != split:
            continue
        title, (spec, lost) = f"The published recipe {name}", _adapted(recipe, request)
        service = request.resolved(spec)
        widest = max(role.layout.tensor for role in service.roles.values())
        if widest > service.pool.devices_per_node or errors(topics.check_all(service)):
            request.remarks.append(f"{title} does not suit this checkpoint.")
        elif not sizing.holds(service, 1):
            request.remarks.append(f"{title} leaves too little memory for this checkpoint.")
        elif (nodes := explanation.nodes_needed(service)) > request.nodes:
            request.remarks.append(f"{title} would need {count(nodes, 'node')}.")
        else:
            left_out = f" Not taken, as they belong to its checkpoint: {', '.join(lost)}."
            gives = f"{title} gives this layout and these flags."
            request.remarks.append(gives + left_out if lost else gives)
            return spec
    return None
