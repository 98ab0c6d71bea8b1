"""What the router must know of an engine's command line, as an annotation of its pod.

It is made from the pod alone, so a pod that an earlier release started gets it while it runs.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import msgspec

from ascend_operator.api.base import Object
from ascend_operator.engines import args, profile, values
from ascend_operator.engines.images import FIRST_RELEASE
from ascend_operator.plan import kv_pool
from ascend_operator.plan.ascend_options import LARGEST_FUSED_BATCH
from ascend_operator.render import engine_pod
from ascend_runtime import contract
from ascend_runtime.router.fleet.traits import TRAITS_ANNOTATION, EngineTraits

_RECOMPUTE = "recompute_scheduler_enable"
_BATCHED_TOKENS = "--max-num-batched-tokens"


def annotations_of(pod: Object) -> dict[str, str]:
    """The annotation for an engine pod, or none if the pod takes no requests."""
    if contract.HTTP_PORTS_ANNOTATION not in pod["metadata"].get("annotations", {}):
        return {}
    containers = pod["spec"]["containers"]
    engine: Object = next((c for c in containers if c["name"] == engine_pod.CONTAINER), {})
    variables = {variable["name"]: variable.get("value") for variable in engine.get("env", ())}
    release = variables.get(contract.RELEASE) or FIRST_RELEASE
    return {TRAITS_ANNOTATION: _annotation(release, *engine.get("args", ()))}


@lru_cache(maxsize=64)
def _annotation(release: str, *words: str) -> str:
    """Every instance of a role has the same command line, which is slow to parse."""
    given = args.settings(list(words), profile.nearest(release))
    return msgspec.json.encode(_traits(given)).decode()


def _traits(given: dict[str, Any]) -> EngineTraits:
    hands_back = values.is_true(args.option(given, _RECOMPUTE))
    decode_only = next(_decode_only_settings(given), None)
    # With that scheduler, data-parallel ranks stop telling each other how many tokens they have.
    ranks_would_hang = hands_back and given.get("--data-parallel-size", 1) != 1
    return EngineTraits(
        adapters=tuple(map(_adapter_name, given.get("--lora-modules", ()))),
        obstacle_to_prompts=_RECOMPUTE if ranks_would_hang else decode_only or _small_batch(given),
        # A transcription hides a hand-back. Only MLA models lose weights, and none takes audio.
        obstacle_to_audio=_RECOMPUTE if hands_back else decode_only,
        fails_on_lost_prefix=_fails_on_lost_prefix(given.get("--kv-transfer-config")),
    )


def _decode_only_settings(given: dict[str, Any]) -> Iterator[str]:
    """With these, a prompt makes a KV consumer's ranks wait for each other, or ends them."""
    for part in ("oproj", "mlp"):
        size = args.option(given, f"finegrained_tp_config.{part}_tensor_parallel_size")
        if (values.as_integer(size) or 0) > 1:
            yield "finegrained_tp_config"
    for switch in ("enable_kv_nz", "sparse_kv_offload_config.enabled"):
        if values.is_true(args.option(given, switch)):
            yield switch.partition(".")[0]


def _small_batch(given: dict[str, Any]) -> str | None:
    """With small batches, the fused MLA preprocess frees the weights that a prompt needs."""
    tokens = given.get(_BATCHED_TOKENS)
    keeps_weights = values.is_true(args.option(given, "mlapo_keep_prefill_weights"))
    if isinstance(tokens, int) and tokens <= LARGEST_FUSED_BATCH and not keeps_weights:
        return f"{_BATCHED_TOKENS}={tokens}"
    return None


def _fails_on_lost_prefix(transfer: object) -> bool:
    uses_pool = isinstance(transfer, dict) and kv_pool.CONNECTOR in json.dumps(transfer)
    return uses_pool and cast(Object, transfer).get("kv_load_failure_policy") != "recompute"


def _adapter_name(module: str) -> str:
    """vLLM takes NAME=PATH, or JSON."""
    try:
        return str(json.loads(module)["name"])
    except (ValueError, KeyError, TypeError):
        return module.partition("=")[0]
