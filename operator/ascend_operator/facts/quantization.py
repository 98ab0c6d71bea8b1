"""Reads how a checkpoint is quantised, as vLLM and vllm-ascend read it."""

import re
from collections.abc import Iterable, Iterator

from ascend_operator.api.base import Object
from ascend_operator.facts.json_reading import as_count, as_list, as_name, as_object
from ascend_operator.facts.model import ModelSlim, Schemes

_FLOAT_BITS = {"fp8": 8, "mxfp8": 8, "modelopt_mxfp8": 8, "mxfp4": 4, "fp4": 4, "modelopt_fp4": 4}
_MATRIX = re.compile(r"(proj\w{0,40}|\.w[123o]|\.w[qo]_[ab])\.weight$")
_SCHEME_IN_NAME = re.compile(r"w(4|8)a(4|8|16)(c8)?", re.IGNORECASE)
# Facts are stored, so a file cannot make them long.
_MOST_SCHEMES = 4
_LONGEST_SCHEME = 40
# compressed-tensors' schemes, by their weights and their activations.
_COMPRESSED = {
    ("int8 by channel", "int8 by tensor"): "W8A8",
    ("int8 by channel", "dynamic int8 by token"): "W8A8_DYNAMIC",
    ("float8 by channel", "dynamic float8 by token"): "W8A8FP8_DYNAMIC",
    ("int4 by channel", "dynamic int8 by token"): "W4A8_DYNAMIC",
    ("float8 by group", "dynamic float8 by group"): "W8A8_MXFP8",
    ("float4 by group", "dynamic float4 by group"): "W4A4_MXFP4",
    ("int4 by group", ""): "W4A16",
    ("asymmetric int4 by group", ""): "W4A16",
}


def _few(names: Iterable[str]) -> list[str]:
    return sorted({name[:_LONGEST_SCHEME] for name in names} - {"FLOAT"})[:_MOST_SCHEMES]


def _bits(scheme: object) -> int | None:
    if width := re.match(r"W(\d{1,2})A", str(scheme)):
        return int(width[1]) or None
    return 16 if scheme == "FLOAT" else None


def scheme_in_name(uri: str) -> str | None:
    """The scheme that ModelSlim's checkpoints carry in their names, such as W4A8C8."""
    found = _SCHEME_IN_NAME.search(uri.partition("@")[0].rstrip("/").rpartition("/")[2])
    return found[0].upper() if found else None


def bits_in_name(uri: str) -> int | None:
    """The width of the weights that a checkpoint's name gives."""
    return _bits(scheme_in_name(uri))


def _matrices(description: Object) -> Iterator[tuple[str, str]]:
    """The kind and the scheme of each matrix of the language model."""
    for name, given in description.items():
        scheme = as_name(given)
        if scheme and _MATRIX.search(name) and not re.search(r"vis(ion|ual)", name):
            kind = "attention" if "attn" in name or "attention" in name else "feed_forward"
            yield "experts" if ".experts." in name else kind, scheme


def model_slim(description: Object) -> ModelSlim:
    """The summary of a ModelSlim description, which names a scheme for each weight."""
    groups: dict[str, list[str]] = {"experts": [], "attention": [], "feed_forward": []}
    for kind, scheme in _matrices(description):
        groups[kind].append(scheme)
    overall = as_name(description.get("model_quant_type"))
    widths = {kind: list(filter(None, map(_bits, found))) for kind, found in groups.items()}
    mean = {
        kind: round(sum(bits) / len(bits), 2) if bits else _bits(overall)
        for kind, bits in widths.items()
    }
    cache = any(description.get(key) for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"))
    schemes = Schemes(
        linear=_few((*groups["attention"], *groups["feed_forward"])),
        experts=_few(groups["experts"]),
        overall=overall,
        cache=as_name(description.get("kv_cache_type")),
        group_size=as_count(description.get("group_size")),
    )
    return ModelSlim(**mean, quantised_cache=cache, schemes=schemes)


def _described(part: object) -> str:
    if not (given := as_object(part)):
        return ""
    bits = as_count(given.get("num_bits")) or 8
    strategy = as_name(given.get("strategy")) or ("group" if given.get("group_size") else "tensor")
    return (
        ("dynamic " if given.get("dynamic") else "")
        + ("asymmetric " if given.get("symmetric") is False else "")
        + f"{as_name(given.get('type')) or 'int'}{bits} by {strategy}"
    )


def _compressed_tensors(block: Object) -> Schemes:
    """Targets are regular expressions of the file's, so they are searched for words, never run."""
    ignored = " ".join(map(str, as_list(block.get("ignore"))))
    spares_attention = "attn" in ignored or "attention" in ignored
    linear, experts, group_size = [], [], None
    for group in map(as_object, as_object(block.get("config_groups")).values()):
        weights, inputs = _described(group.get("weights")), group.get("input_activations")
        if not weights:
            continue
        scheme = _COMPRESSED.get((weights, _described(inputs)))
        scheme = scheme or " with ".join(filter(None, (weights, _described(inputs))))
        targets = " ".join(map(str, as_list(group.get("targets"))))
        if ("Linear" in targets and not spares_attention) or "attn" in targets:
            linear.append(scheme)
        if "Linear" in targets or "expert" in targets.replace("shared_expert", ""):
            experts.append(scheme)
        group_size = as_count(group["weights"].get("group_size")) or group_size
    return Schemes(linear=_few(linear), experts=_few(experts), group_size=group_size)


def _method(block: Object) -> str:
    method = (as_name(block.get("quant_method")) or "").lower()
    settings = as_object(block.get("quantization")) or block
    by_modelopt = as_object(block.get("producer")).get("name") == "modelopt"
    if by_modelopt or "modelopt_quant_config" in settings or method == "modelopt":
        algorithm = str(settings.get("quant_algo")).upper()
        return {"NVFP4": "modelopt_fp4", "MXFP8": "modelopt_mxfp8"}.get(algorithm, "modelopt")
    # vllm-ascend claims a block that names no method.
    return method.replace("compressed_tensors", "compressed-tensors") or "ascend"


def description_in(block: Object) -> Object | None:
    """The block, if the engine takes it for the ModelSlim description and reads no other file."""
    names_only = "quant_method" in block and block.keys() <= {"quant_method", "model_quant_type"}
    return block if block and _method(block) == "ascend" and not names_only else None


def block_of(config: Object) -> Object:
    """The part of a config.json that says how it is quantised."""
    return as_object(config.get("quantization_config") or config.get("compression_config"))


def shape_fields(config: Object) -> Object:
    """The fields of `Shape` that a config.json's quantisation block gives."""
    if not (block := block_of(config)):
        return {}
    method, schemes = _method(block), None
    if description := description_in(block):
        schemes = model_slim(description).schemes
    elif method == "compressed-tensors":
        schemes = _compressed_tensors(block)
    groups = as_object(block.get("config_groups")).values()
    stated = [as_object(as_object(group).get("weights")).get("num_bits") for group in groups]
    bits = [count for value in (*stated, block.get("bits")) if (count := as_count(value))]
    sides = as_list(block.get("weight_block_size"))
    return {
        "quantization": method,
        "weight_bits": min(bits, default=_FLOAT_BITS.get(method)),
        "expert_bits": _FLOAT_BITS.get(str(config.get("expert_dtype"))),
        "block_scales": bool(sides) or None,
        "scale_block": max(filter(None, map(as_count, sides)), default=None),
        "static_activations": block.get("activation_scheme") == "static" or None,
        "schemes": schemes,
    }
