"""What upstream runs each family of models with, apart from any layout.

The rows follow the model tutorials of vllm-ascend 0.35. Where a tutorial names no parser, the row
has the one that vLLM made for the family.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final, Literal

from ascend_operator.api.base import Object
from ascend_operator.facts.model import Shape


@dataclass(frozen=True)
class Speculation:
    """One way in which a family drafts tokens."""

    method: str
    tokens: int
    # Where the draft's weights are: in layers that config.json states, in a DSpark block that it
    # states, in every checkpoint of the family, or in a checkpoint of their own.
    weights: Literal["layers", "block", "always", "apart"] = "layers"
    # The draft runs outside graphs.
    eager: bool = False

    def config(self, shape: Shape, *, has_draft: bool) -> Object | None:
        """The value of --speculative-config, or None if this checkpoint lacks the weights."""
        present = {"layers": shape.prediction_layers, "block": shape.draft_block, "always": True}
        if not present.get(self.weights, has_draft):
            return None
        tokens = shape.draft_block if self.weights == "block" else self.tokens
        eager = {"enforce_eager": True} if self.eager else {}
        return {"method": self.method, "num_speculative_tokens": tokens, **eager}


@dataclass(frozen=True)
class Family:
    """Models that take the same parsers, tokenizer mode and speculation."""

    name: str
    # What its architectures' names begin with.
    architectures: tuple[str, ...]
    tool_parser: str | None
    reasoning_parser: str | None = None
    tokenizer_mode: str | None = None
    # The first whose weights the checkpoint has is taken.
    speculation: tuple[Speculation, ...] = ()
    # By chip, the fewest nodes, above one, on which upstream splits prefill from decode.
    split_nodes: Mapping[str, int] = field(default_factory=dict)
    # Where families share an architecture, these tell them apart.
    in_name: str = ""
    least_hidden: int = 0
    # Upstream gives it an 8-bit index cache, whatever its checkpoint.
    quantised_index: bool = False
    # A model of this architecture has served on the emulator. None has on an NPU.
    served: bool = False

    def holds(self, shape: Shape, checkpoint: str) -> bool:
        return (
            (shape.architecture or "").startswith(self.architectures)
            and (shape.hidden or 0) >= self.least_hidden
            and re.search(self.in_name, checkpoint, re.IGNORECASE) is not None
        )

    @property
    def parser_flags(self) -> Object:
        flags = {
            "--tokenizer-mode": self.tokenizer_mode,
            "--enable-auto-tool-choice": self.tool_parser is not None,
            "--tool-call-parser": self.tool_parser,
            "--reasoning-parser": self.reasoning_parser,
        }
        return {flag: value for flag, value in flags.items() if value}


def _one_name(name: str, architecture: str, parser: str, *speculation: Speculation) -> Family:
    """A family whose two parsers have the same name."""
    return Family(name, (architecture,), parser, parser, speculation=speculation)


_MTP = Speculation("mtp", 3)
_QWEN_MTP = Speculation("qwen3_5_mtp", 3)
_GLM_MTP = Speculation("deepseek_mtp", 3, eager=True)
_DEEPSEEK_V4 = Family(
    "DeepSeek-V4-Flash",
    ("DeepseekV4For",),
    tool_parser="deepseek_v4",
    reasoning_parser="deepseek_v4",
    tokenizer_mode="deepseek_v4",
    speculation=(Speculation("dspark", 5, "block", eager=True), Speculation("mtp", 1, eager=True)),
    split_nodes={"A2": 4, "A3": 2, "A5": 2},
    quantised_index=True,
    served=True,
)
_DEEPSEEK_V3 = Family(
    "DeepSeek-V3",
    ("DeepseekV3For",),
    "deepseek_v3",
    speculation=(Speculation("mtp", 1),),
    split_nodes={"A3": 4},
    served=True,
)
_KIMI_K3 = Family(
    "Kimi-K3",
    ("KimiK3",),
    tool_parser="kimi_k3",
    reasoning_parser="kimi_k3",
    tokenizer_mode="kimi_k3",
    speculation=(Speculation("dspark", 7, "apart", eager=True),),
    split_nodes={"A3": 8, "A5": 8},
)
_MINIMAX_M3 = replace(
    _one_name("MiniMax-M3", "MiniMaxM3", "minimax_m3", Speculation("dspark", 7, "apart", True)),
    split_nodes={"A2": 6, "A3": 3, "A5": 2},
)
_QWEN3_5 = Family(
    "Qwen3.5 to 3.8", ("Qwen3_5",), "qwen3_coder", "qwen3", speculation=(_QWEN_MTP,), served=True
)
_QWEN3 = Family("Qwen3", ("Qwen3For", "Qwen3MoeFor"), "hermes", "qwen3", served=True)
_QWEN3_OTHERS = replace(
    _QWEN3, name="Qwen3-VL and Qwen3-Next", architectures=("Qwen3VL", "Qwen3Next"), served=False
)

# The first row that holds a model is its family.
FAMILIES: Final = (
    replace(
        _DEEPSEEK_V4,
        name="DeepSeek-V4-Pro",
        least_hidden=7168,
        split_nodes={"A2": 8, "A3": 4, "A5": 6},
    ),
    _DEEPSEEK_V4,
    Family(
        "DeepSeek-V4.1",
        ("DeepseekV41",),
        tool_parser="deepseek_v41",
        reasoning_parser="deepseek_v41",
        tokenizer_mode="deepseek_v41",
        speculation=(Speculation("dspark", 5, "always"),),
        split_nodes={"A2": 2, "A3": 2, "A5": 2},
    ),
    Family(
        "DeepSeek-V3.2",
        ("DeepseekV32",),
        "deepseek_v32",
        "deepseek_v3",
        "deepseek_v32",
        (Speculation("mtp", 1),),
        served=True,
    ),
    replace(_one_name("Kimi-K2", "DeepseekV3For", "kimi_k2"), in_name="kimi", served=True),
    replace(_DEEPSEEK_V3, name="DeepSeek-R1", reasoning_parser="deepseek_r1", in_name="r1"),
    replace(
        _DEEPSEEK_V3,
        name="DeepSeek-V3.1",
        tool_parser="deepseek_v31",
        reasoning_parser="deepseek_v3",
        in_name=r"v3[._-]1",
    ),
    _DEEPSEEK_V3,
    Family("DeepSeek-V2", ("DeepseekV2For",), None, served=True),
    replace(
        _one_name("GLM-5 to 5.3", "GlmMoeDsa", "glm47", _GLM_MTP),
        split_nodes={"A2": 8, "A3": 4, "A5": 4},
        served=True,
    ),
    replace(
        _one_name("GLM-5.3-Flash", "Glm5Next", "glm47", _GLM_MTP),
        split_nodes={"A2": 4, "A3": 2, "A5": 2},
    ),
    replace(
        _KIMI_K3,
        name="Kimi-K3.1",
        architectures=("KimiK31",),
        speculation=(Speculation("dspark", 3, "apart"),),
    ),
    _KIMI_K3,
    _one_name("Kimi-K2.5 to 2.7", "KimiK25", "kimi_k2"),
    replace(
        _MINIMAX_M3,
        name="MiniMax-M3.1",
        in_name=r"m3[._-]1",
        speculation=(Speculation("dspark", 7, "always"),),
    ),
    replace(_MINIMAX_M3, served=True),
    Family("MiniMax-M2", ("MiniMaxM2",), "minimax_m2", "minimax_m2_append_think"),
    replace(
        _QWEN3_5,
        name="Qwen3.5-397B and larger",
        architectures=("Qwen3_5Moe",),
        least_hidden=4096,
        split_nodes={"A2": 2, "A3": 2, "A5": 2},
    ),
    _QWEN3_5,
    Family(
        "Qwen3.8-Flash-Next",
        ("Qwen4Exp",),
        "qwen3_xml",
        "qwen3",
        speculation=(_QWEN_MTP,),
        split_nodes={"A2": 2, "A3": 2, "A5": 2},
    ),
    Family(
        "Qwen4",
        ("Qwen4Moe",),
        tool_parser="qwen4",
        reasoning_parser="qwen4",
        tokenizer_mode="qwen4",
        speculation=(_MTP,),
    ),
    # These do not think, and the reasoning parser would take their whole answer for thought.
    replace(
        _QWEN3,
        name="Qwen3-Coder",
        tool_parser="qwen3_coder",
        reasoning_parser=None,
        in_name="coder",
    ),
    replace(_QWEN3, reasoning_parser=None, in_name="instruct"),
    replace(_QWEN3_OTHERS, tool_parser="qwen3_coder", reasoning_parser=None, in_name="coder"),
    replace(_QWEN3_OTHERS, in_name="thinking"),
    replace(_QWEN3_OTHERS, reasoning_parser=None),
    _QWEN3,
    Family("Qwen2.5", ("Qwen2ForCausalLM", "Qwen2_5_VL"), "hermes", served=True),
    replace(_one_name("Step-5", "Step5", "step5", _MTP), split_nodes={"A3": 3}),
    _one_name("Hy4-Flash", "HYV4Flash", "hy_v4", Speculation("dfly", 5, "always")),
    _one_name("Hy4", "HYV4", "hy_v4", _MTP),
    _one_name("Hy3", "HYV3", "hy_v3"),
    _one_name("Gemma 4", "Gemma4", "gemma4"),
    Family("Dots3-Note", ("Dots3Note",), "dots", speculation=(replace(_MTP, eager=True),)),
    Family("gpt-oss", ("GptOss",), "openai", "openai_gptoss"),
    # Many publishers use this architecture, each with its own way to call a tool.
    Family("Llama", ("LlamaForCausalLM",), None, served=True),
)


def of(shape: Shape, checkpoint: str) -> Family | None:
    """The family of a model with this shape and this name."""
    return next((family for family in FAMILIES if family.holds(shape, checkpoint)), None)
