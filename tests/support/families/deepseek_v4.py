"""A tiny DeepSeek-V4-Flash in W8A8, under the names of DeepSeek's own checkpoint.

One checkpoint ends in an MTP layer, as the first release does, and one in DSpark's draft layers.
Heads keep their published widths, because vllm-ascend sizes its cache pages for them.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

DESCRIPTION = "quant_model_description.json"
WEIGHTS = "quant_model_weight_w8a8_dynamic.safetensors"
DEPTH = 4
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 64,
    "num_hidden_layers": DEPTH,
    "num_hash_layers": 2,
    "num_nextn_predict_layers": 1,
    # Every kind of layer, and then the draft's.
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 16,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 12,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "swiglu_limit": 1.0,
    "max_position_embeddings": 32768,
    "rope_scaling": {
        "type": "yarn",
        "factor": 2,
        "original_max_position_embeddings": 16384,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
DSPARK = {
    "dspark_block_size": 5,
    "dspark_target_layer_ids": [2, 3],
    "dspark_markov_rank": 64,
    "dspark_noise_token_id": 0,
    "n_mtp_layers": 1,
}
# From transformers' names to the checkpoint's, in this order.
_RENAMED = {
    r"^model\.": "",
    rf"^layers\.{DEPTH}\.": "mtp.0.",
    "^embed_tokens": "embed",
    "^lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"compressor\.indexer\.(scorer\.)?(q_b_proj|weights_proj)": r"indexer.\2",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "kv_proj": "wkv",
    r"([qo]_[ab])_proj": r"w\1",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"\.mlp\.": ".ffn.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "e_score_correction_bias": "bias",
}
_QUANTISED = re.compile(r"\.(wq_a|wq_b|attn\.wkv|w[123])\.weight$")
_FLOAT32 = re.compile(r"hc_|attn_sink|ape$|gate\.bias|confidence_head")


def stored_name(name):
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


class Network:
    """transformers' model in float32, with one more of its layers as the MTP block."""

    def __init__(self):
        from quantised import Experts

        family = transformers.models.deepseek_v4.modeling_deepseek_v4
        settings = json.loads(json.dumps(CONFIG)) | {"num_hidden_layers": DEPTH + 1}
        config = transformers.DeepseekV4Config(**settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.body = self.model.model
        for layer in self.body.layers:
            experts = range(config.n_routed_experts)
            layer.mlp.experts = Experts(family.DeepseekV4MLP(config) for _ in experts)
        self.mtp, width = self.body.layers[DEPTH], config.hidden_size
        for norm in ("enorm", "hnorm", "norm"):
            setattr(self.mtp, norm, family.DeepseekV4RMSNorm(width))
        self.mtp.e_proj, self.mtp.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.mtp.hc_head = family.DeepseekV4HyperHead(config)
        self.mtp.head = nn.Linear(width, config.vocab_size, bias=False)
        self.mtp.emb = nn.ModuleDict({"tok_emb": nn.Embedding(config.vocab_size, width)})
        self.model.eval().requires_grad_(False)

    def weights(self):
        return {stored_name(name): weight for name, weight in self.model.state_dict().items()}

    def _through(self, layers, streams, ids=None):
        positions = torch.arange(len(streams))[None]
        behind = positions.T - positions
        unseen = (behind < 0) | (behind >= self.model.config.sliding_window)
        inputs = {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": torch.zeros(unseen.shape).masked_fill(unseen, -torch.inf)[None, None],
            "position_embeddings": {
                kind: self.body.rotary_emb(streams, positions, kind)
                for kind in ("main", "compress")
            },
        }
        for layer in layers:
            streams = layer(streams[None], **inputs)[0]
        return streams

    def hidden(self, ids):
        """Each position's residual streams, before the head merges them."""
        ids = torch.tensor(ids)
        streams = self.body.embed_tokens(ids)[:, None].repeat(1, self.model.config.hc_mult, 1)
        return self._through(self.body.layers[:DEPTH], streams, ids)

    def logits(self, ids):
        return self.model.lm_head(self.body.norm(self.body.hc_head(self.hidden(ids)[None])[0]))

    def drafts(self, hidden, following, count):
        """MTP's next tokens, from each position's streams and the token that followed it."""
        mtp, drafts = self.mtp, []
        for _ in range(count):
            embedded = mtp.emb.tok_emb(torch.tensor([*following, *drafts]))
            embedded[0] = 0
            joined = mtp.e_proj(mtp.enorm(embedded))[:, None] + mtp.h_proj(mtp.hnorm(hidden))
            last = self._through([mtp], joined)[-1:]
            drafts.append(int(mtp.head(mtp.norm(mtp.hc_head(last[None]))).argmax()))
            hidden = torch.cat([hidden, last])
        return drafts


def _randomise(weights):
    for name, weight in weights.items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), 8).argsort()[:, : weight.shape[1]])
        elif "norm" in name or name.endswith("_scale"):
            weight.uniform_(0.5, 1.5)
        elif name.endswith(("_base", "ape", "attn_sink")):
            weight.normal_(0, 1)
        elif name.endswith("bias"):
            weight.normal_(0, 0.1)
        elif name == "embed.weight":
            weight.normal_(0, 1)
        else:
            gain = 0.5 if re.search(r"w2|head\.", name) else 1
            weight.normal_(0, gain * weight.shape[1] ** -0.5)
            # Rows of unequal size, so that a scale on the wrong row shows.
            weight.mul_(torch.empty(len(weight), 1).uniform_(0.5, 1.5))
    # A random MTP layer is never right. One that passes the embedding on often is.
    weights["mtp.0.enorm.weight"].fill_(1)
    weights["mtp.0.e_proj.weight"].mul_(0.1).add_(torch.eye(CONFIG["hidden_size"]))
    weights["mtp.0.h_proj.weight"].mul_(0.1)
    weights["mtp.0.emb.tok_emb.weight"].copy_(weights["embed.weight"])
    for shared in ("norm.weight", "head.weight", "hc_head_fn", "hc_head_base", "hc_head_scale"):
        weights[f"mtp.0.{shared}"].copy_(weights[shared])


def _with_dspark(weights):
    """The MTP block becomes the draft's layer. Its Markov head guesses from the last token."""
    width, targets = CONFIG["hidden_size"], len(DSPARK["dspark_target_layer_ids"])
    only_mtp = re.compile(r"mtp\.0\.([eh]_proj|[eh]norm|emb|head)\.")
    return {name: weight for name, weight in weights.items() if not only_mtp.match(name)} | {
        "mtp.0.main_proj.weight": torch.randn(width, targets * width) / width,
        "mtp.0.main_norm.weight": torch.ones(width),
        "mtp.0.markov_head.markov_w1.weight": 8 * weights["embed.weight"] * weights["norm.weight"],
        "mtp.0.markov_head.markov_w2.weight": weights["head.weight"],
        "mtp.0.confidence_head.proj.weight": torch.zeros(1, width + DSPARK["dspark_markov_rank"]),
    }


def _write(folder, config, weights):
    from make_models import word_tokenizer

    tensors, description = {}, {"model_quant_type": "W8A8_DYNAMIC"}
    for name, weight in weights.items():
        if _QUANTISED.search(name):
            step = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
            parts = {
                name: (weight / step).round().clamp(-127, 127).to(torch.int8),
                f"{name}_scale": step,
                f"{name}_offset": torch.zeros_like(step),
            }
        else:
            stays = _FLOAT32.search(name) or not weight.is_floating_point()
            parts = {name: weight.clone() if stays else weight.bfloat16()}
        tensors |= parts
        description |= dict.fromkeys(parts, "W8A8_DYNAMIC" if len(parts) > 1 else "FLOAT")
    word_tokenizer().save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1))
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def save(target):
    torch.manual_seed(0)
    weights = Network().weights()
    _randomise(weights)
    _write(target / "deepseek-v4-w8a8", CONFIG, weights)
    _write(target / "deepseek-v4-dspark-w8a8", CONFIG | DSPARK, _with_dspark(weights))


def _round_rows(_module, inputs):
    step = inputs[0].abs().amax(-1, keepdim=True) / 127
    return (inputs[0] / step).round() * step


def load(folder):
    """Float32 on rounded weights and activations. Its indexer's scores are not quantised."""
    network, stored = Network(), load_file(folder / WEIGHTS)
    for name, weight in network.weights().items():
        if name in stored or not name.startswith("mtp."):  # DSpark's checkpoint has no MTP layer.
            weight.copy_(stored[name].float() * stored.get(f"{name}_scale", torch.ones(1)).float())
    for name, module in network.model.named_modules():
        if _QUANTISED.search(stored_name(f"{name}.weight")):
            module.register_forward_pre_hook(_round_rows)
    return network
