"""`python -m ascend_sandbox.npu.small_models FOLDER`: random models that suit the emulated NPU.

`aisctl qualify` runs this in a pod. It needs no hub.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch

transformers: Any = importlib.import_module("transformers")
tokenizers: Any = importlib.import_module("tokenizers")

_END = "<|im_end|>"
_VISION = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
_CHAT = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% endfor %}"
)


def _tokenizer() -> Any:
    """One token for each byte, so that any text has tokens of its own."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.Qwen2Tokenizer(vocab=plain.get_vocab(), merges=[], eos_token=_END)
    tokenizer.add_special_tokens({"additional_special_tokens": list(_VISION.values())})
    tokenizer.chat_template = _CHAT
    return tokenizer


def _shape(tokenizer: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _save_text_model(folder: Path) -> None:
    tokenizer = _tokenizer()
    config = transformers.DeepseekV2Config(
        hidden_size=64,
        initializer_range=0.15,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=None,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=16,
        first_k_dense_replace=1,
        n_routed_experts=8,
        n_shared_experts=1,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        topk_method="greedy",
        n_group=1,
        topk_group=1,
        **_shape(tokenizer),
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "mlp.gate." in name:  # As initialised, it would send every token to the same experts.
            weight.normal_(0, 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_image_model(folder: Path) -> None:
    tokenizer = _tokenizer()
    transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(min_pixels=3136, max_pixels=200704),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=_CHAT,
    ).save_pretrained(folder)
    text = _shape(tokenizer) | {
        "hidden_size": 256,
        "initializer_range": 0.08,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        # Ascend uses its M-RoPE operator only for these sections, which need heads of 128.
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [16, 24, 24],
        },
    }
    vision = {
        "depth": 2,
        "hidden_size": 160,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 256,
        "fullatt_block_indexes": [1],
        "initializer_range": 0.08,
    }
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in _VISION.items()}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, tie_word_embeddings=False, **ids
    )
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        _save_text_model(Path(sys.argv[1], "text"))
        _save_image_model(Path(sys.argv[1], "image"))
