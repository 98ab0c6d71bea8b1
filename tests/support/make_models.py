"""Writes the tiny random models that tests serve. Runs in the engine's environment."""

import importlib
import sys
from pathlib import Path

import torch
import transformers

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
IMAGE_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def text_configs():
    return {
        "llama": transformers.LlamaConfig(num_key_value_heads=2, **SHAPE),
        "qwen2": transformers.Qwen2Config(num_key_value_heads=2, **SHAPE),
        "qwen3": transformers.Qwen3Config(num_key_value_heads=2, head_dim=16, **SHAPE),
        "qwen3-moe": transformers.Qwen3MoeConfig(
            num_key_value_heads=2,
            head_dim=16,
            num_experts=8,
            norm_topk_prob=True,
            **EXPERTS,
            **SHAPE,
        ),
        # One expert group: Ascend ranks groups by their top two, DeepSeek-V2 by their best.
        "deepseek-v2": transformers.DeepseekV2Config(
            topk_method="greedy", q_lora_rank=None, **mla(), **EXPERTS, **SHAPE
        ),
        "deepseek-v3": transformers.DeepseekV3Config(
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            q_lora_rank=32,
            **mla(),
            **EXPERTS,
            # Its expert scaling magnifies MLA's bfloat16 rounding, so the weights are smaller.
            **SHAPE | {"initializer_range": 0.07},
        ),
    }


def quantised_configs():
    grouped = mla() | {"n_group": 2}
    return {
        "deepseek-v3-w8a8": transformers.DeepseekV3Config(
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            q_lora_rank=32,
            num_nextn_predict_layers=1,
            **grouped,
            **EXPERTS,
            **SHAPE,
        ),
        "qwen3-moe-w8a8": text_configs()["qwen3-moe"],
    }


def mla():
    return {
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    }


def word_tokenizer():
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(SHAPE["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=AddedToken("w2", single_word=True)
    )


def save_text_model(config, folder, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        # As initialised these are constant, which would hide a mix-up.
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif "mlp.gate." in name:
            weight.normal_(0, 0.15)
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)


def save_image_model(smol, folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    special = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    tokenizer.add_special_tokens({"additional_special_tokens": list(special.values())})
    tokenizer.chat_template = IMAGE_CHAT
    transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(min_pixels=3136, max_pixels=200704),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=IMAGE_CHAT,
    ).save_pretrained(folder)
    # Ascend uses its M-RoPE operator only for these sections, which need heads of 128.
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [16, 24, 24]}
    text = SHAPE | {"vocab_size": 49216, "hidden_size": 256, "initializer_range": 0.08}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 160,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 256,
            "fullatt_block_indexes": [1],
            "initializer_range": 0.08,
        },
        tie_word_embeddings=False,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in special.items()},
    )
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)


def save_images(folder):
    from PIL import Image, ImageDraw

    folder.mkdir()
    for colour in ("red", "blue"):
        image = Image.new("RGB", (336, 392), "white")
        ImageDraw.Draw(image).ellipse((20, 20, 316, 372), fill=colour)
        image.save(folder / f"{colour}.png")


if __name__ == "__main__":
    smol, target = map(Path, sys.argv[1:])
    sys.path.append(str(Path(__file__).parent))  # Isolated mode leaves it out.
    with torch.no_grad():
        for name, config in quantised_configs().items():
            importlib.import_module("quantised").save(config, target / name)
            word_tokenizer().save_pretrained(target / name)
        for name, config in text_configs().items():
            save_text_model(config, target / name)
        save_text_model(text_configs()["llama"], target / "llama-retrained", seed=1)
        save_image_model(smol, target / "qwen2.5-vl")
        for family in sorted(Path(__file__).with_name("families").glob("*.py")):
            importlib.import_module(f"families.{family.stem}").save(target)
    save_images(target / "images")
    (target / "smol").symlink_to(smol)
