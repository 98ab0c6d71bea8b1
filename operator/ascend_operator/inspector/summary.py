"""A model's small files, cut down to facts. Weights are never opened."""

import json
import re

from ascend_operator.api.base import Object
from ascend_operator.facts.model import Checkpoint, ModelFacts, ModelSlim
from ascend_operator.facts.model_config import shape_of
from ascend_operator.inspector.sources import LARGEST_FILE, InspectionError, Source, locate

DESCRIPTION = "quant_model_description.json"
_WEIGHT_FORMATS = (".safetensors", ".bin", ".pt")
_POINTER_BYTES = 1024


def _json(source: Source, name: str) -> Object:
    where = f"{name} of {source.name}" if source.listed else source.name
    if source.sizes[name] > LARGEST_FILE:
        raise InspectionError(f"{where} exceeds {LARGEST_FILE >> 20} MiB. Check that it is JSON.")
    content = source.read(name)
    if content.startswith(b"version https://git-lfs"):
        raise InspectionError(f"{where} is a Git LFS pointer. Run git lfs pull in that folder.")
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as failure:
        raise InspectionError(f"{where} is not JSON: {failure}. Fetch it again.") from None
    if not isinstance(found, dict):
        raise InspectionError(f"{where} holds no JSON object. Fetch it again.")
    return found


def _weights(source: Source) -> tuple[int | None, bool]:
    """Their bytes, and whether they are there. By the index, as a folder can hold two copies."""
    top = {name: size for name, size in source.sizes.items() if "/" not in name}
    for suffix in _WEIGHT_FORMATS:
        indexes = sorted(name for name in top if name.endswith(f"{suffix}.index.json"))
        if indexes:
            index = _json(source, indexes[-1])
            files, metadata = index.get("weight_map"), index.get("metadata")
            shards = set(map(str, files.values())) if isinstance(files, dict) else set()
            present = sum(source.sizes.get(shard, 0) for shard in shards)
            stated = metadata.get("total_size") if isinstance(metadata, dict) else None
            if shards <= source.sizes.keys() and present > len(shards) * _POINTER_BYTES:
                return present, True
            # The shards are absent, or only pointers to them are here.
            if isinstance(stated, int | float) and 0 < stated < 2**60:
                return int(stated), False
        elif (loose := sum(top[name] for name in top if name.endswith(suffix))) > _POINTER_BYTES:
            return loose, True
    return None, False


def _bits(scheme: object) -> int | None:
    if width := re.match(r"W(\d{1,2})A", str(scheme)):
        return int(width[1]) or None
    return 16 if scheme == "FLOAT" else None


def _model_slim(description: Object) -> ModelSlim:
    groups: dict[str, list[int]] = {"experts": [], "attention": [], "feed_forward": []}
    for name, scheme in description.items():
        is_matrix = re.search(r"(proj\w*|\.w[123o]|\.w[qo]_[ab])\.weight$", name)
        if not is_matrix or re.search(r"vis(ion|ual)", name) or not (bits := _bits(scheme)):
            continue
        kind = "attention" if "attn" in name or "attention" in name else "feed_forward"
        groups["experts" if ".experts." in name else kind].append(bits)
    overall = _bits(description.get("model_quant_type"))
    mean = {
        kind: round(sum(bits) / len(bits), 2) if bits else overall for kind, bits in groups.items()
    }
    cache = any(description.get(key) for key in ("kv_cache_type", "kv_quant_type", "fa_quant_type"))
    return ModelSlim(**mean, quantised_cache=cache)


def _checkpoint(source: Source) -> Checkpoint:
    if "config.json" not in source.sizes:
        raise InspectionError(
            f"{source.name} has no config.json. Name the folder that holds the model's own files, "
            "in the Transformers format."
        )
    shape = shape_of(_json(source, "config.json"))
    if not (shape.architecture or shape.model_type or shape.layers):
        raise InspectionError(
            f"{source.name} describes no model: there is no architectures or model_type. "
            "Give the model's own config.json."
        )
    size, present = _weights(source)
    return Checkpoint(
        shape=shape,
        weight_bytes=size,
        has_weights=present if source.listed else None,
        model_slim=_model_slim(_json(source, DESCRIPTION)) if DESCRIPTION in source.sizes else None,
    )


def inspect(model: str, draft: str | None = None) -> ModelFacts:
    source, draft_source = locate(model), locate(draft) if draft else None
    return ModelFacts(
        **dict(_checkpoint(source)),
        commit=source.commit,
        draft=_checkpoint(draft_source) if draft_source else None,
        draft_commit=draft_source.commit if draft_source else None,
    )
