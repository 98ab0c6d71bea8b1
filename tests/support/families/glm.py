"""GLM-5.2 and DeepSeek-V3.2, each in float32 and in W8A8, with an MTP layer, and a W4A8 GLM."""

import json

import make_models
import quantised
import transformers

SHAPE = {
    **make_models.SHAPE,
    **make_models.EXPERTS,
    **make_models.mla(),
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "q_lora_rank": 32,
    "num_nextn_predict_layers": 1,
    # transformers gives MLA's own norms this value, whatever the configuration says.
    "rms_norm_eps": 1e-6,
    "index_topk": 32,
    # With few heads, many keys would tie at a score of zero.
    "index_n_heads": 32,
    # The int8 caches rotate 128 lanes of the indexer, and scale the latent in tiles of 128.
    "index_head_dim": 128,
    "kv_lora_rank": 128,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def glm():
    """Every second layer has no indexer, and attends to what the layer before it picked."""
    return transformers.GlmMoeDsaConfig(
        index_topk_freq=2,
        index_skip_topk_offset=1,
        index_share_for_mtp_iteration=True,
        indexer_rope_interleave=True,
        **SHAPE | {"num_hidden_layers": 4},
    )


def deepseek():
    return transformers.DeepseekV32Config(rope_parameters=dict(YARN), **SHAPE)


def _allow_an_int8_index_cache(folder):
    """vllm-ascend quantises only the indexers that a checkpoint marks, as the C8 ones do."""
    path = folder / quantised.DESCRIPTION
    described = json.loads(path.read_text())
    indexers = [
        key.removesuffix(".wq_b.weight") for key in described if key.endswith("wq_b.weight")
    ]
    marks = {f"{indexer}.quant_type": "INT8_DYNAMIC" for indexer in indexers}
    path.write_text(json.dumps(described | marks, indent=1))


def save(target):
    for name, config in (("glm-5.2", glm), ("deepseek-v3.2", deepseek)):
        quantised.save_unquantised(config(), target / name)
        quantised.save(config(), target / f"{name}-w8a8")
        for folder in (name, f"{name}-w8a8"):
            make_models.word_tokenizer().save_pretrained(target / folder)
    # Dynamic projections take vllm-ascend's fused preprocessing, and static ones its plain steps.
    quantised.save(glm(), target / "glm-5.2-w4a8c8", expert_bits=4, dynamic=True)
    make_models.word_tokenizer().save_pretrained(target / "glm-5.2-w4a8c8")
    for folder in ("glm-5.2-w8a8", "glm-5.2-w4a8c8"):
        _allow_an_int8_index_cache(target / folder)
