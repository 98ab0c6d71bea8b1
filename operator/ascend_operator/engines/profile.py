"""One profile for each vllm-ascend release, and the choice among them.

A profile is a file in `profiles/`, which `make generate` writes from that release's source.
"""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from ascend_operator.engines.releases import BEHAVIOURS, SYNONYMS, Behaviour
from ascend_runtime import pins

FOLDER: Final = Path(__file__).with_name("profiles")
RELEASES: Final = tuple(sorted(path.stem for path in FOLDER.glob("*.json")))

# The engine's defaults, where the plan or a rule depends on one. All releases have the same.
DEFAULT_BLOCK_SIZE: Final = 128
DEFAULT_MEMORY_USE: Final = 0.92
# Flags that decide how weights are built and read, so attention and FFN ranks need them alike.
SHARED_WITH_FFN: Final = ("--hf-overrides", "--load-format", "--model-loader-extra-config")


@dataclass(frozen=True)
class KvFlag:
    """A flag that changes the KV cache's layout or content, or how a prompt becomes tokens."""

    default: str | None = None
    # Otherwise prefill and decode may differ in it, within limits that their own rules check.
    must_match: bool = True


# A change to any of these keeps old prefill instances from new decode instances.
KV_FLAGS: Final = {
    "--attention-config": KvFlag(must_match=False),
    "--block-size": KvFlag(must_match=False),
    "--speculative-config": KvFlag(must_match=False),
    "--kv-cache-dtype": KvFlag("auto"),
    "--tokenizer-mode": KvFlag("auto"),
    "--tokenizer": KvFlag(),
    "--chat-template": KvFlag(),
    "--default-chat-template-kwargs": KvFlag(),
    "--hf-overrides": KvFlag(),
    "--mm-processor-kwargs": KvFlag(),
    "--mamba-cache-dtype": KvFlag(must_match=False),
    "--mamba-ssm-cache-dtype": KvFlag(must_match=False),
    "--kv-cache-dtype-skip-layers": KvFlag(),
    "--disable-sliding-window": KvFlag(),
    "--code-revision": KvFlag(),
    "--hf-config-path": KvFlag(),
    "--model-class-overrides": KvFlag(),
    "--lora-target-modules": KvFlag(),
    "--enable-tower-connector-lora": KvFlag(),
    "--video-pruning-method": KvFlag(),
    **dict.fromkeys(
        (
            *("--mamba-block-size", "--mamba-cache-mode", "--disable-hybrid-kv-cache-manager"),
            *("--cp-kv-cache-interleave-size", "--dcp-kv-cache-interleave-size"),
            *("--attention-backend", "--override-attention-dtype", "--calculate-kv-scales"),
            *("--kv-sharing-fast-prefill", "--model-impl", "--quantization-config"),
            *("--spec-method", "--spec-model", "--spec-tokens", "--engram-config"),
        ),
        KvFlag(must_match=False),
    ),
}
# The keys of --additional-config that change the KV cache's layout.
KV_OPTIONS: Final = ("enable_kvpp", "enable_sparse_li_c8", "enable_sparse_sfa_c8")

# Flags that decide whether and how an engine takes a request, which prefill and decode both get.
# A change to any of these also keeps old instances from new ones.
REQUEST_FLAGS: Final = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "--tool-parser-plugin"),
    *("--exclude-tools-when-tool-choice-none", "--reasoning-parser", "--reasoning-parser-plugin"),
    *("--reasoning-config", "--chat-template-content-format", "--trust-request-chat-template"),
    *("--enable-lora", "--lora-modules", "--max-lora-rank", "--lora-dtype", "--default-mm-loras"),
    *("--allowed-local-media-path", "--allowed-media-domains", "--media-io-kwargs"),
    *("--language-model-only", "--interleave-mm-strings", "--video-pruning-rate"),
    *("--tokenizer-revision", "--tool-strict-level", "--reasoning-effort-map"),
    *("--trust-request-mm-kwargs", "--max-expert-lora-rank", "--enable-lora-embedding-modules"),
)


@dataclass(frozen=True, eq=False)
class EngineProfile:
    """What one release of vllm-ascend, with its vLLM, accepts."""

    release: str
    # Model runners. The first is the default.
    runners: list[str]
    kv_connectors: list[str]
    # By long name: each flag's kind, other spellings, choices and bounds.
    flags: dict[str, dict[str, Any]]
    # The keys of --additional-config, and those that the engine overwrites.
    additional_config: dict[str, Any]
    discarded_additional_config: list[str]
    # The environment variables that vllm-ascend reads, and vLLM's own.
    variables: list[str]
    architectures: list[str]
    pooling_architectures: list[str]
    model_types: list[str]
    quantization: list[str]
    # By a chip's quantisation backend and the kind of layer, such as "standard moe".
    quantization_schemes: dict[str, list[str]]
    reasoning_parsers: list[str]
    tool_parsers: list[str]

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """The long name of each way to write a flag."""
        return {
            word: name
            for name, flag in self.flags.items()
            for word in (name, *flag.get("also", ()))
        }

    @property
    def behaviour(self) -> Behaviour:
        """How this release's own checks differ from other releases'."""
        return BEHAVIOURS[self.release]

    def runner(self, asked: str | None) -> str:
        """The model runner that the engine ends up with."""
        return asked if asked in self.runners else self.runners[0]

    def choices(self, flag: str) -> list[str] | None:
        """The values that one of its flags takes, or None if any will do."""
        parsers = {
            "--reasoning-parser": self.reasoning_parsers,
            "--tool-call-parser": self.tool_parsers,
        }
        return parsers.get(flag) or self.flags[flag].get("choices")

    def has(self, setting: str) -> bool:
        """Whether it reads a variable, a flag or a dotted key, and takes the value after any =."""
        path, equals, value = setting.partition("=")
        if not path.startswith("--"):
            return path.startswith("parallelism.") or path in self.variables
        name, *keys = path.split(".")
        if (flag := self.flags.get(name)) is None:
            return False
        shape: Any = flag.get("keys") or self.choices(name)
        if name == "--additional-config":
            shape = self.additional_config
        for key in keys:
            if isinstance(shape, dict) and key not in shape:
                return False
            shape = shape[key] if isinstance(shape, dict) else None
        return not (equals and isinstance(shape, list)) or value in map(str, shape)

    def other_name(self, setting: str) -> str | None:
        """What this release calls a setting that it lacks under this name."""
        path = setting.partition("=")[0]
        lacks_name = not self.has(path)
        groups = (names for names in SYNONYMS if setting in names or (lacks_name and path in names))
        return next((name for names in groups for name in names if self.has(name)), None)


@functools.cache
def named(release: str = pins.VLLM_ASCEND) -> EngineProfile:
    """The profile of one of `RELEASES`."""
    return EngineProfile(release, **json.loads((FOLDER / f"{release}.json").read_text()))


def nearest(release: str) -> EngineProfile:
    """The profile of this release, or else of the one whose version is closest."""

    def distance(known: str) -> list[int]:
        ours, theirs = (map(int, re.findall(r"\d+", text)[:3]) for text in (known, release))
        return [abs(a - b) for a, b in zip(ours, theirs, strict=True)]

    return named(release if release in RELEASES else min(RELEASES, key=distance))


def releases_with(setting: str) -> list[str]:
    """The releases that read a setting, written as `EngineProfile.has` takes it."""
    return [release for release in RELEASES if named(release).has(setting)]
