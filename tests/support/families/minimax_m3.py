"""MiniMax-M3 in float32 and in W8A8, on the same rounded weights, and a DSpark draft for it."""

import json
import re
from types import SimpleNamespace

import make_models
import quantised
import torch
import transformers
from safetensors.torch import load_file, save_file

NAME = "minimax-m3"
WEIGHTS = "model.safetensors"
SHAPE = make_models.SHAPE | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 2048,
}
_QUANTISED = re.compile(r"language_model\..*(\.[qkvo]_proj|(gate|up|down)_proj|\.w[123])\.weight")


def _config():
    text = SHAPE | {
        "intermediate_size": 32,
        "shared_intermediate_size": 32,
        "dense_intermediate_size": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        # Low enough to be reached.
        "swiglu_limit": 1.0,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
        },
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "layer_types": ["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"],
        "index_n_heads": 2,
        # The fewest for which CANN's indexer picks the blocks itself, as it does the published 16.
        "index_topk_blocks": 8,
    }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return transformers.MiniMaxM3VLConfig(
        text_config=text,
        vision_config=vision,
        projector_hidden_size=32,
        image_token_index=0,
        video_token_index=1,
    )


def _random_model():
    torch.manual_seed(0)
    model = transformers.MiniMaxM3SparseForConditionalGeneration(_config())
    for name, weight in model.state_dict().items():
        if "norm" in name:
            weight.uniform_(-0.5, 0.5)
        elif name.endswith("bias"):
            weight.normal_(0, 0.03)
        else:
            weight.normal_(0, 1 if "embed" in name else 0.15 if "mlp.gate." in name else 0.06)
    return model


def _save_both_widths(model, plain, w8a8):
    model.save_pretrained(plain)
    rounded, tensors, description = {}, {}, {"model_quant_type": "W8A8_DYNAMIC"}
    for key, weight in load_file(plain / WEIGHTS).items():
        # transformers saves a dense MLP under another name than the published checkpoint's.
        key = key.replace("layers.0.block_sparse_moe", "layers.0.mlp")
        name, _, leaf = key.rpartition(".")
        if _QUANTISED.fullmatch(key):
            scheme, parts = "W8A8_DYNAMIC", quantised.int8_parts(name, weight, None)
            rounded[key] = parts["weight"] * parts["weight_scale"].float()
        else:
            routes = "e_score" in key or ".gate." in key
            scheme, parts = "FLOAT", {leaf: weight if routes else weight.bfloat16()}
            rounded[key] = parts[leaf].float()
        tensors |= {f"{name}.{part}": value for part, value in parts.items()}
        description |= {f"{name}.{part}": scheme for part in parts}
    save_file(rounded, plain / WEIGHTS, {"format": "pt"})
    model.config.dtype = model.config.text_config.dtype = torch.bfloat16
    model.config.save_pretrained(w8a8)
    save_file(tensors, w8a8 / quantised.WEIGHTS, {"format": "pt"})
    (w8a8 / quantised.DESCRIPTION).write_text(json.dumps(description, indent=1))


def _save_draft(target_model, folder):
    """A random draft is never right. One whose Markov head skips the target's layers often is."""
    width, body = SHAPE["hidden_size"], target_model.model.language_model
    config = transformers.Qwen3Config(
        **SHAPE | {"num_hidden_layers": 1},
        target_layer_ids=[0, 1],
        mask_token_id=0,
        block_size=7,
        markov_rank=width,
    )
    tensors = transformers.Qwen3Model(config).state_dict()
    del tensors["embed_tokens.weight"]
    tensors |= {
        "norm.weight": torch.full((width,), 0.01),
        "fc.weight": torch.randn(width, 2 * width) * 0.06,
        "hidden_norm.weight": torch.ones(width),
        "markov_head.markov_w1.weight": body.norm(body.embed_tokens.weight),
        "markov_head.markov_w2.weight": target_model.lm_head.weight.clone(),
    }
    config.architectures = ["Qwen3DSparkModel"]
    config.save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def save(target):
    model = _random_model()
    _save_draft(model, target / f"{NAME}-dspark")
    _save_both_widths(model, target / NAME, target / f"{NAME}-w8a8")
    for folder in (NAME, f"{NAME}-w8a8"):
        make_models.word_tokenizer().save_pretrained(target / folder)
        # The reasoning parser wants its markers in the vocabulary.
        words = target / folder / "tokenizer.json"
        text = words.read_text().replace('"w510"', '"<mm:think>"')
        words.write_text(text.replace('"w511"', '"</mm:think>"'))


def load(folder):
    """transformers' own model, which reads the float32 checkpoint for both."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder.with_name(NAME), dtype=torch.float32
    )
    return SimpleNamespace(
        model=model, logits=lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0]
    )
