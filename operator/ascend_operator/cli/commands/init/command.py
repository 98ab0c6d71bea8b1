"""`aisctl init`: a first manifest for a model, a chip and a number of nodes.

The model's family gives the parsers and the speculation. The layout is a published recipe's where
one fits, and otherwise the smallest that holds the model.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ascend_operator.admission import topics
from ascend_operator.admission.findings import Finding
from ascend_operator.admission.review import review
from ascend_operator.admission.rules import pooling, speculation
from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import MAX_REPLICAS
from ascend_operator.cli.commands import explanation
from ascend_operator.cli.commands.init import families, recipes, sizing
from ascend_operator.cli.commands.init.families import Family
from ascend_operator.cli.commands.init.request import Request, count, errors
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import drafts, reading
from ascend_operator.facts import chips, location
from ascend_operator.facts.model import ModelFacts
from ascend_operator.facts.quantization import scheme_in_name
from ascend_operator.plan.resolved import ResolvedService

USUAL_LENGTH: Final = 32768
# A config.json alone does not tell these from the chat models that they were made from.
_POOLING_NAME = re.compile("embed|rerank", re.IGNORECASE)


def _checkpoint(uri: str) -> str:
    return uri.partition("@")[0].rstrip("/").rpartition("/")[2]


def _speculation(family: Family, request: Request) -> Object:
    shape, has_draft = request.facts.shape, "draftUri" in request.base["model"]
    for way in family.speculation:
        if (way.weights == "apart") == has_draft and (
            config := way.config(shape, has_draft=has_draft)
        ):
            return {"--speculative-config": config}
    if has_draft:
        raise CommandError(
            f"Upstream gives {family.name} no draft model. Leave out --draft-model, and add "
            "model.draftUri and --speculative-config to the manifest."
        )
    if any(way.weights == "apart" for way in family.speculation):
        request.remarks.append("Upstream speculates with a DSpark draft: give --draft-model.")
    return {}


def _cache_flags(family: Family, request: Request) -> Object:
    """The 8-bit caches of sparse attention, for a checkpoint that was calibrated for them."""
    kind = "fp8" if chips.can(request.base["accelerator"]).fp8 else "int8"
    index = {"--attention-config": {"indexer_kv_dtype": kind}}
    is_calibrated = (scheme_in_name(request.base["model"]["uri"]) or "").endswith("C8")
    if request.facts.shape.sparse_attention and is_calibrated:
        return {"--kv-cache-dtype": kind, **index}
    return index if family.quantised_index else {}


def _family(request: Request) -> Family | None:
    """Put the family's flags into the request, and say how far it is known to work."""
    shape, name = request.facts.shape, _checkpoint(request.base["model"]["uri"])
    profile = request.resolved(request.base | {"decode": {}}).profile
    if pooling.task({}, request.facts, profile):
        return None
    if request.facts.has_weights is None and _POOLING_NAME.search(name):
        request.flags = {"--runner": "pooling"}
        request.remarks.append("By its name, the model embeds or ranks, and generates nothing.")
        return None
    family = families.of(shape, name)
    if family is None or family.tool_parser is None:
        request.remarks.append(
            "No tool parser is known for this model, so a request with tools is refused. To take "
            "them, add --enable-auto-tool-choice and its --tool-call-parser to args."
        )
    if family:
        request.flags = family.parser_flags | _speculation(family, request)
        request.flags |= _cache_flags(family, request)
    if request.flags and family:
        request.remarks.append(f"{', '.join(request.flags)}: as upstream runs {family.name}.")
    if family and family.served:
        request.remarks.append("This architecture has served on the emulator, and not on an NPU.")
    else:
        request.remarks.append(
            "This architecture has not served through this project, on the emulator or on an NPU."
        )
    return family


def _laid_out(request: Request, *, split: bool) -> Object:
    profile = request.resolved(request.base | {"decode": {}}).profile
    spec = dict(request.base)
    for role in ("prefill", "decode") if split else ("decode",):
        spec[role] = {"args": drafts.flag_words(request.flags, profile)} if request.flags else {}
    if recipe := recipes.fitting(request, split=split):
        return recipe
    found = errors(topics.check_all(request.resolved(spec)))
    _refuse([error for error in found if not topics.BY_ID[error.rule].about_layout])
    return sizing.smallest(request, spec)


def _spec(request: Request, family: Family | None, split: bool | None) -> Object:
    """Without the user's word, it is split where upstream splits on so many nodes."""
    least = family and family.split_nodes.get(request.base["accelerator"])
    if split is None and least and request.nodes >= least:
        try:
            spec = _laid_out(request, split=True)
        except sizing.NoRoomError:
            request.remarks.append("The nodes hold this checkpoint only once, so it is not split.")
        else:
            request.remarks.append(
                f"Upstream splits prefill from decode from {least} nodes up: see --no-split."
            )
            return spec
    return _laid_out(request, split=bool(split))


def _filling(spec: Object, request: Request, most_copies: int) -> Object:
    """The spec with as many copies of its instances as the nodes hold."""
    service = request.resolved(spec)
    counts = {role: explanation.instances(service, role) for role in service.roles}
    devices = sum(each * service.roles[role].layout.devices for role, each in counts.items())
    most = request.nodes * service.pool.devices_per_node // devices
    for copies in range(min(most, most_copies, MAX_REPLICAS // max(counts.values())), 1, -1):
        filled = spec | {
            role: {"replicas": None} | spec[role] | {"replicas": each * copies}
            for role, each in counts.items()
        }
        if explanation.nodes_needed(request.resolved(filled)) <= request.nodes:
            return filled
    return spec


def _with_copies(spec: Object, request: Request, arguments: argparse.Namespace) -> Object:
    """`replicas` wins over kubectl scale, so it is written only for those who ask for a number."""
    filled = _filling(spec, request, arguments.replicas or MAX_REPLICAS)
    if filled == spec:
        return spec
    roles = request.resolved(spec).roles
    if arguments.nodes or arguments.replicas:
        request.remarks.append(
            "While a role has replicas, the operator undoes kubectl scale. Remove that field to "
            "scale by command or by an autoscaler."
        )
        return filled
    commands = " and ".join(
        f"kubectl scale air/{request.name}-{role} --replicas={filled[role]['replicas']}"
        for role in roles
    )
    request.remarks.append(f"The node has room for more: run {commands}, or give --nodes 1.")
    return spec


def _model(arguments: argparse.Namespace, facts: ModelFacts, remarks: list[str]) -> Object:
    model: Object = {"uri": arguments.model}
    limit, scheme = facts.shape.longest_request or 0, scheme_in_name(arguments.model)
    if length := arguments.max_length or (USUAL_LENGTH if limit > USUAL_LENGTH else None):
        model["maxLength"] = length
    if facts.model_slim:
        model["quantization"] = "ascend"
    elif scheme and facts.has_weights is None and not facts.shape.quantization:
        model["quantization"] = "ascend"
        remarks.append(
            f"By its name, the checkpoint is ModelSlim's {scheme}, and its weights are counted so. "
            "Give its whole folder as --model-config to have them measured."
        )
    if not chips.can(arguments.accelerator).bfloat16 and facts.shape.dtype == "bfloat16":
        model["dtype"] = "float16"
    if arguments.draft_model:
        model["draftUri"] = arguments.draft_model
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


def _refuse(found: list[Finding]) -> None:
    if found:
        trust = any(error.field == "spec.model.trustRemoteCode" for error in found)
        hint = ["To set that field, give --trust-remote-code."] if trust else []
        raise CommandError("\n  ".join(["No manifest is accepted:", *map(str, found), *hint]))


def _summary(service: ResolvedService, nodes: int) -> Iterator[str]:
    for name, role in service.roles.items():
        instances = count(explanation.instances(service, name), "instance")
        text = f"{name}: {instances} of {explanation.parallelism_words(role.layout)}."
        if tokens := explanation.cache_tokens(service, role):
            text += f" The KV cache holds at most about {tokens:,} tokens on each data rank."
        yield text
    length, limit = service.spec.model.max_length, service.shape.longest_request
    if length and limit and length < limit:
        yield f"Requests are limited to {length} of the model's {limit} tokens: see --max-length."
    yield (
        f"It takes {explanation.nodes_needed(service)} of {count(nodes, 'node')}. The figures "
        "come from the model's sizes, and say nothing of throughput: measure with aisctl bench."
    )


def run(arguments: argparse.Namespace) -> int:
    """Print the manifest, and why it has this layout."""
    facts, remarks = _facts(arguments), list[str]()
    site = reading.site(arguments.values) if arguments.values else Site()
    base: Object = {"accelerator": arguments.accelerator}
    base |= {"pool": arguments.pool} if arguments.pool else {}
    base["model"] = _model(arguments, facts, remarks)
    name, nodes = arguments.name or drafts.name_for(arguments.model), arguments.nodes or 1
    request = Request(name, nodes, arguments.max_length, site, facts, base, remarks=remarks)
    # A draft is not used until the roles have their flags.
    early = review(name, base | {"decode": {}}, site, None).errors
    _refuse([error for error in early if error.rule != speculation.DRAFT.id])
    spec = _with_copies(_spec(request, _family(request), arguments.split), request, arguments)
    verdict = review(name, spec, site, facts)
    _refuse(verdict.errors)
    drafts.print_manifest(name, spec)
    drafts.print_remarks([*remarks, *_summary(request.resolved(spec), nodes)], verdict.warnings)
    return 0
