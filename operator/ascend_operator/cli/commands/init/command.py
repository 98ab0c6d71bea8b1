"""`aisctl init`: a first manifest for a model, a chip and a number of nodes.

It is a published recipe where one fits. Otherwise it is the smallest instance that holds the
model. Either is repeated until the nodes are full.
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Final

from ascend_operator.admission import topics
from ascend_operator.admission.findings import Finding
from ascend_operator.admission.review import review
from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE, MAX_REPLICAS, Parallelism, Spec
from ascend_operator.cli.commands import explanation
from ascend_operator.cli.commands.init import recipes
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import drafts, reading
from ascend_operator.engines import args
from ascend_operator.facts import chips, location
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan import hccl, memory
from ascend_operator.plan.resolved import ResolvedService

USUAL_LENGTH: Final = 32768
# An instance is roomy if a rank's KV cache holds this many longest requests.
_ROOMY_REQUESTS = 4
# Of the memory budget, what is left for weights and KV cache beside activations.
_USABLE = 0.9
# Upstream's guides prefer TP4 for an MoE model's attention.
_MOE_TENSOR_SIZES = (4, 8, 2, 16, 1)
_SCHEME_IN_NAME = re.compile(r"w\d+a\d+(c\d+)?", re.IGNORECASE)
# What a recipe sets for its own checkpoint's quantisation.
_SCHEME_FLAGS = ("--kv-cache-dtype", "--attention-config", "--additional-config")


@dataclass
class _Request:
    name: str
    nodes: int
    max_length: int | None
    site: Site
    facts: ModelFacts
    # The spec's accelerator, pool and model.
    base: Object
    remarks: list[str] = field(default_factory=list)

    def resolved(self, spec: Object) -> ResolvedService:
        return ResolvedService.of(self.name, Spec.model_validate(spec), self.site, self.facts)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _errors(findings: Iterator[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _holds(service: ResolvedService, requests: int) -> bool:
    needs = (memory.of(service, role) for role in service.roles.values())
    return all(
        need and need.weights.estimate + requests * need.cache.estimate <= need.budget * _USABLE
        for need in needs
    )


def _scheme(uri: str) -> str | None:
    found = _SCHEME_IN_NAME.search(uri.rstrip("/").rpartition("/")[2])
    return found[0].upper() if found else None


def _adapted(recipe: Object, request: _Request) -> tuple[Object, list[str]]:
    """A recipe for the user's checkpoint, and the flags that it loses by that."""
    spec = {key: value for key, value in recipe.items() if key not in request.base}
    published, model = recipe["model"], dict(request.base["model"])
    limit = request.facts.shape.longest_request or published["maxLength"]
    model["maxLength"] = request.max_length or min(published["maxLength"], limit)
    unfit = ["--speculative-config"] if "draftUri" in published else []
    if _scheme(published["uri"]) != _scheme(model["uri"]):
        unfit += _SCHEME_FLAGS
    spec = request.base | {"model": model} | spec
    lost = []
    for name, role in request.resolved(spec).roles.items():
        lost += [found.name for found in role.arguments if found.name in unfit]
        kept = {
            k: v for k, v in args.settings(role.engine.args, role.profile).items() if k not in unfit
        }
        spec[name] = spec[name] | {"args": drafts.flag_words(kept, role.profile)}
    return spec, list(dict.fromkeys(lost))


def _from_recipe(request: _Request) -> Object | None:
    if not (published := recipes.published_for(request.facts.shape)):
        return None
    title, recipe = f"The published recipe {published[0]}", published[1]
    spec, lost = _adapted(recipe, request)
    service = request.resolved(spec)
    widest = max(role.layout.tensor for role in service.roles.values())
    if widest > service.pool.devices_per_node or _errors(topics.check_all(service)):
        request.remarks.append(f"{title} does not suit this checkpoint on this chip.")
    elif not _holds(service, 1):
        request.remarks.append(f"{title} leaves too little memory for this checkpoint.")
    elif (nodes := explanation.nodes_needed(service)) > request.nodes:
        request.remarks.append(f"{title} would need {_count(nodes, 'node')}.")
    else:
        chip = recipe["accelerator"]
        other_chip = f" It was published for {chip}." * (chip != spec["accelerator"])
        left_out = f" Left out, as they belong to its checkpoint: {', '.join(lost)}." * bool(lost)
        request.remarks.append(f"{title} gives this layout and these flags.{other_chip}{left_out}")
        return spec
    return None


def _layouts(service: ResolvedService) -> Iterator[Parallelism]:
    """From the fewest devices up. Tensor parallelism never leaves a node."""
    per_node = service.pool.devices_per_node
    parts = [count for count in range(1, per_node) if per_node % count == 0]
    for devices in (*parts, *range(per_node, MAX_DEVICES_PER_ROLE + 1, per_node)):
        if service.shape.experts:
            for tensor in _MOE_TENSOR_SIZES:
                if devices % tensor == 0 and per_node % tensor == 0:
                    yield Parallelism(data=devices // tensor, tensor=tensor, expert=True)
            continue
        for tensor in (per_node, *reversed(parts)):
            if devices % tensor == 0 and devices // tensor <= (service.shape.layers or 1):
                yield Parallelism(tensor=tensor, pipeline=devices // tensor)


def _passing(service: ResolvedService, requests: int, most_devices: int) -> Iterator[Parallelism]:
    for sizes in takewhile(lambda sizes: sizes.devices <= most_devices, _layouts(service)):
        trial = service.with_layouts({"decode": sizes})
        if _holds(trial, requests) and not _errors(topics.check_all(trial)):
            yield sizes


def _from_memory(request: _Request, service: ResolvedService) -> Object:
    need, pool = memory.of(service, service.roles["decode"]), service.pool
    if need is None:
        raise CommandError(
            "The model's files do not say how large it is. Give its whole folder as --model-config."
        )
    available = request.nodes * pool.devices_per_node
    experts = service.shape.experts or 0
    ample = _passing(service, _ROOMY_REQUESTS, available)
    roomy = next((sizes for sizes in ample if experts % sizes.devices == 0), None)
    if not (sizes := roomy or next(_passing(service, 1, available), None)):
        chip, larger = pool.accelerator, next(_passing(service, 1, MAX_DEVICES_PER_ROLE), None)
        nodes = larger and -(-larger.devices // pool.devices_per_node)
        raise CommandError(
            f"The model does not fit {_count(request.nodes, f'{chip} node')}: its weights take "
            f"about {need.weights.estimate / memory.GIB:,.0f} GiB, beside the KV cache of one "
            f"request of {need.tokens} tokens. "
            + (f"It fits {nodes} nodes: give --nodes {nodes}." if nodes else "No layout holds it.")
            + " A quantised checkpoint or a shorter --max-length needs less."
        )
    requests = _count(_ROOMY_REQUESTS if roomy else 1, "longest request")
    why = f"An instance has {_count(sizes.devices, 'device')}: the fewest that hold the weights "
    why += f"and, on each rank, the KV cache of {requests}."
    if sizes.expert:
        why += f" The experts are spread {'evenly ' * bool(roomy)}over all of them."
    request.remarks.append(f"{why} Tensor parallelism stays within a node.")
    parallelism = sizes.model_dump(exclude_defaults=True)
    return request.base | {"decode": {"parallelism": parallelism} if parallelism else {}}


def _filling(spec: Object, request: _Request, most_copies: int) -> Object:
    """The spec with as many copies of its instances as the nodes hold."""
    service = request.resolved(spec)
    counts = {role: explanation.instances(service, role) for role in service.roles}
    devices = sum(count * service.roles[role].layout.devices for role, count in counts.items())
    most = request.nodes * service.pool.devices_per_node // devices
    for copies in range(min(most, most_copies, MAX_REPLICAS // max(counts.values())), 1, -1):
        filled = spec | {
            role: {"replicas": None} | spec[role] | {"replicas": count * copies}
            for role, count in counts.items()
        }
        if explanation.nodes_needed(request.resolved(filled)) <= request.nodes:
            return filled
    return spec


def _with_buffers(spec: Object, request: _Request) -> Object:
    """Drop a recipe's HCCL buffer where MC2 needs more, so that the operator derives it."""
    service = request.resolved(spec)
    for name, role in service.roles.items():
        given, needed = hccl.buffer_mib(role), hccl.mc2_buffer_mib(service, role)
        if given and needed and given < needed:
            others = [v for v in spec[name]["env"] if v["name"] != hccl.BUFFER_VARIABLE]
            spec = spec | {name: spec[name] | {"env": others}}
    return spec


def _model(arguments: argparse.Namespace, facts: ModelFacts, remarks: list[str]) -> Object:
    model: Object = {"uri": arguments.model}
    limit, scheme = facts.shape.longest_request or 0, _scheme(arguments.model)
    if length := arguments.max_length or (USUAL_LENGTH if limit > USUAL_LENGTH else None):
        model["maxLength"] = length
    if facts.model_slim:
        model["quantization"] = "ascend"
    elif scheme and facts.has_weights is None and not facts.shape.quantization:
        model["quantization"] = "ascend"
        remarks.append(
            f"By its name, the checkpoint is ModelSlim's {scheme}; its weights count as 8 bits. "
            "Give its whole folder as --model-config to have them measured."
        )
    if not chips.can(arguments.accelerator).bfloat16 and facts.shape.dtype == "bfloat16":
        model["dtype"] = "float16"
    if arguments.trust_remote_code:
        model["trustRemoteCode"] = True
    return model


def _facts(arguments: argparse.Namespace) -> ModelFacts:
    if (where := location.parse(arguments.model)) is None:
        raise CommandError(f"The model is {arguments.model!r}. Give {location.FORMS}.")
    if arguments.model_config or where.on_hub:
        return reading.model_facts(arguments.model_config or arguments.model)
    if where.scheme == "hostpath" and Path(where.source).is_dir():
        return reading.model_facts(where.source)
    raise CommandError(
        f"{arguments.model} cannot be read from here. Give its config.json, a copy of its folder "
        "or its hf://org/name as --model-config."
    )


def _refuse(errors: list[Finding]) -> None:
    if errors:
        trust = any(error.field == "spec.model.trustRemoteCode" for error in errors)
        hint = ["To set that field, give --trust-remote-code."] * trust
        raise CommandError("\n  ".join(["No manifest is accepted:", *map(str, errors), *hint]))


def _summary(service: ResolvedService, nodes: int) -> Iterator[str]:
    for name, role in service.roles.items():
        count, tokens = (
            explanation.instances(service, name),
            explanation.cache_tokens(service, role),
        )
        text = (
            f"{name}: {_count(count, 'instance')} of {explanation.parallelism_words(role.layout)}."
        )
        holds = f" The KV cache holds at most about {tokens or 0:,} tokens on each data rank."
        yield text + holds * bool(tokens)
    length, limit = service.spec.model.max_length, service.shape.longest_request
    if length and limit and length < limit:
        yield f"Requests are limited to {length} of the model's {limit} tokens: see --max-length."
    yield (
        f"It takes {explanation.nodes_needed(service)} of {_count(nodes, 'node')}. The figures "
        "come from the model's sizes, and say nothing of throughput: measure with aisctl bench."
    )


def run(arguments: argparse.Namespace) -> int:
    """Print the manifest, and why it has this layout."""
    facts, remarks = _facts(arguments), list[str]()
    site = reading.site(arguments.values) if arguments.values else Site()
    base: Object = {"accelerator": arguments.accelerator}
    base |= {"pool": arguments.pool} if arguments.pool else {}
    base["model"] = _model(arguments, facts, remarks)
    name = arguments.name or drafts.name_for(arguments.model)
    request = _Request(name, arguments.nodes, arguments.max_length, site, facts, base, remarks)
    _refuse(review(name, base | {"decode": {}}, site, None).errors)
    if not (spec := _from_recipe(request)):
        service = request.resolved(base | {"decode": {}})
        errors = _errors(topics.check_all(service))
        _refuse([error for error in errors if not topics.BY_ID[error.rule].about_layout])
        spec = _from_memory(request, service)
    spec = _filling(_with_buffers(spec, request), request, arguments.replicas or MAX_REPLICAS)
    verdict = review(name, spec, site, facts)
    _refuse(verdict.errors)
    drafts.print_manifest(name, spec)
    drafts.print_remarks(
        [*remarks, *_summary(request.resolved(spec), request.nodes)], verdict.warnings
    )
    return 0
