"""The families of models that can run beside an FFN role, and where each one comes apart.

Admission and both sides' workers read this table, so it imports no engine.
"""

import re
from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class Family:
    """Models in which every layer makes one call to a module that can move to another pod."""

    architectures: tuple[str, ...]
    # What a decoder layer calls that module. Dense and expert layers may differ.
    ffn: tuple[str, ...] = ("mlp",)
    # What checkpoints call it, where the model renames it as it loads.
    ffn_in_checkpoints: tuple[str, ...] = ()
    # A layer's modules that an FFN rank does not build.
    attention: tuple[str, ...] = ("self_attn",)
    # Encoders, such as a vision tower. They stay whole beside attention, with their own MLPs.
    towers: tuple[str, ...] = ()
    # The FFN takes each row's token id, by which some layers choose their experts.
    routes_by_token_id: bool = False
    # The plugin in the images of 0.1.0 can split it too.
    in_first_release: bool = False

    def is_ffn(self, module: str) -> bool:
        """Whether this module is a decoder layer's FFN, which an attention rank does not build."""
        return self._in_decoder_layer(module, self.ffn, then="$")

    def is_ffn_weight(self, weight: str) -> bool:
        """Whether this parameter, or this tensor of a checkpoint, belongs to an FFN."""
        return self._in_decoder_layer(weight, self.ffn + self.ffn_in_checkpoints, then=r"\.")

    def is_attention_only(self, module: str) -> bool:
        """Whether an FFN rank leaves this module unbuilt."""
        return module.rpartition(".")[2] in (
            *self.attention,
            *self.towers,
            "embed_tokens",
            "lm_head",
        )

    def _in_decoder_layer(self, path: str, names: tuple[str, ...], then: str) -> bool:
        if any(part in self.towers for part in path.split(".")):
            return False
        return re.search(rf"layers\.\d+\.({'|'.join(names)}){then}", path) is not None


FAMILIES: Final = (
    Family(("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM"), in_first_release=True),
    Family(("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")),
    Family(("DeepseekV4ForCausalLM",), ffn_in_checkpoints=("ffn",), routes_by_token_id=True),
    Family(("LlamaForCausalLM",), in_first_release=True),
    Family(("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"), in_first_release=True),
    Family(
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
        attention=("self_attn", "linear_attn"),
        towers=("visual",),
    ),
)

BY_ARCHITECTURE: Final = {name: family for family in FAMILIES for name in family.architectures}
