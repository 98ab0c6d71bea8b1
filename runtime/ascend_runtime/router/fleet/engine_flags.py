"""What the router must know of an engine's command line, read from its pod.

Pods of any operator release have their flags there, so running services need no restart.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from ascend_runtime.kube import Object

_CONTAINER = "engine"
# Each pattern allows JSON and vLLM's dotted form. With these, vllm-ascend builds a KV consumer
# for decode steps only: a prompt makes its ranks wait for each other for ever, or ends them.
_DECODE_ONLY = {
    "finegrained_tp_config": r'(?:oproj|mlp)_tensor_parallel_size["\s:=]+(?:[2-9]|\d\d)',
    "enable_kv_nz": r'enable_kv_nz["\s:=]+(?:true|1|yes|on)',
    "sparse_kv_offload_config": r"sparse_kv_offload",
}
_RECOMPUTE = "recompute_scheduler_enable"
_HANDS_BACK = re.compile(
    r'recompute[-_]scheduler[-_]enable["\s:=]+(?:true|1|yes|on)', re.IGNORECASE
)
# With that scheduler, data-parallel ranks stop telling each other how many tokens they have.
_DATA_PARALLEL = "--data-parallel-size"
# At or below this, the fused MLA preprocess frees the weights that a prompt needs.
_MLAPO_MOST_TOKENS = 1024
_BATCHED_TOKENS = re.compile(r"--max[-_]num[-_]batched[-_]tokens[=\s]([\d.]+)([kK]?)(?!\S)")
_KEEPS_WEIGHTS = re.compile(r'mlapo_keep_prefill_weights["\s:=]+true', re.IGNORECASE)
_ADAPTER_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"|^([^={]+)=')


@dataclass(frozen=True)
class EngineFlags:
    """The facts about one engine that decide which requests it may get."""

    # The setting under which this engine, as a KV consumer, may be unable to compute a prompt.
    decode_only_setting: str | None = None
    hands_back: bool = False
    adapters: frozenset[str] = frozenset()

    def obstacle_to(self, reason: str) -> str | None:
        """The setting that keeps this decode engine from serving such a request alone."""
        if reason != "audio":
            return self.decode_only_setting
        # A transcription hides a hand-back. Only MLA models lose weights, and none takes audio.
        if self.hands_back:
            return _RECOMPUTE
        return self.decode_only_setting if self.decode_only_setting in _DECODE_ONLY else None


def flags_of(pod: Object) -> EngineFlags:
    """Read the flags of a pod's engine container."""
    containers = pod.get("spec", {}).get("containers", ())
    words = (word for c in containers if c["name"] == _CONTAINER for word in c.get("args", ()))
    return _read(tuple(words))


@lru_cache(maxsize=256)
def _read(words: tuple[str, ...]) -> EngineFlags:
    line = " ".join(words)
    return EngineFlags(_decode_only_setting(line), bool(_HANDS_BACK.search(line)), _adapters(words))


def _decode_only_setting(line: str) -> str | None:
    if _HANDS_BACK.search(line) and _DATA_PARALLEL in line:
        return _RECOMPUTE
    for setting, pattern in _DECODE_ONLY.items():
        if re.search(pattern.replace("_", "[-_]"), line, re.IGNORECASE):
            return setting
    for number, unit in _BATCHED_TOKENS.findall(line)[-1:]:
        tokens = float(number) * {"": 1, "k": 1000, "K": 1024}[unit]
        if tokens <= _MLAPO_MOST_TOKENS and not _KEEPS_WEIGHTS.search(line):
            return f"--max-num-batched-tokens={number}{unit}"
    return None


def _adapters(words: tuple[str, ...]) -> frozenset[str]:
    names, flag = set(), ""
    for word in words:
        value = word
        if word.startswith("--"):
            flag, _, value = word.partition("=")
        if flag.replace("_", "-") == "--lora-modules" and (found := _ADAPTER_NAME.search(value)):
            names.add(found[1] or found[2])
    return frozenset(names)
