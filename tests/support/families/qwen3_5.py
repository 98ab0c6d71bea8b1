"""Tiny Qwen3.5 checkpoints (dense, MoE, and MoE in W4A8), and the network that judges them.

As published, each has a vision tower, three delta nets to each layer of full attention, and an MTP
layer under `mtp.`. Heads have their real widths, on which vllm-ascend's choice of kernels depends.
"""

import copy
import json

import quantised
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

WEIGHTS = "model.safetensors"
WORDS = 512
VISION_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
PARSER_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHAT = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} "
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }} "
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% endfor %}"
)
TEXT = {
    "vocab_size": 576,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "max_position_embeddings": 2048,
    "eos_token_id": WORDS,
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
VISION = {
    "depth": 1,
    "hidden_size": 144,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": TEXT["hidden_size"],
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [],
}


class Network:
    """transformers' model, and an MTP layer that is made of transformers' parts."""

    def __init__(self, config):
        self.model = transformers.AutoModelForImageTextToText.from_config(config).float()
        self.body = self.model.model.language_model
        text = copy.deepcopy(self.body.config)
        text.layer_types = ["full_attention"]
        width, norm = text.hidden_size, type(self.body.norm)
        self.mtp = self.model.mtp = nn.ModuleDict(
            {
                "pre_fc_norm_embedding": norm(width),
                "pre_fc_norm_hidden": norm(width),
                "fc": nn.Linear(2 * width, width, bias=False),
                "layers": nn.ModuleList([type(self.body.layers[0])(text, 0)]),
                "norm": norm(width),
            }
        )
        self.model.eval().requires_grad_(False)

    def hidden(self, ids):
        return self.body(torch.tensor([ids]), use_cache=False).last_hidden_state[0]

    def logits(self, ids):
        return self.model.lm_head(self.hidden(ids))

    def drafts(self, hidden, following, count):
        """MTP's next tokens, from each position's hidden state and the token that followed it."""
        mtp, drafts = self.mtp, []
        for _ in range(count):
            embedded = self.body.embed_tokens(torch.tensor([*following, *drafts]))
            parts = mtp.pre_fc_norm_embedding(embedded), mtp.pre_fc_norm_hidden(hidden)
            rows, length = mtp.fc(torch.cat(parts, dim=-1))[None], len(hidden)
            angles = self.body.rotary_emb(rows, torch.arange(length).expand(3, 1, -1))
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = mtp.norm(mtp.layers[0](rows, angles, mask)[0, -1:])
            drafts.append(int(self.model.lm_head(last).argmax()))
            hidden = torch.cat([hidden, last])
        return drafts


def _randomise(network):
    for name, weight in network.model.state_dict().items():
        if name.endswith("A_log"):
            # Some heads forget within a few tokens, and some remember hundreds.
            weight.copy_(torch.logspace(-2.7, -0.5, len(weight)).log())
        elif name.endswith("bias"):
            weight.normal_(0, 0.3 if "dt_bias" in name else 0.03)
        elif "norm" in name:
            stored_less_one = "visual" not in name and "linear_attn" not in name
            weight.uniform_(0.5, 1.5).sub_(float(stored_less_one))
        elif "embed_tokens" in name or "conv1d" in name:
            weight.normal_(0, 0.6)
        elif name.endswith(("out_proj.weight", "o_proj.weight")):
            weight.normal_(0, 0.012)
        else:
            weight.normal_(0, 0.15 if "mlp.gate." in name else 0.05)
    # Some words are commoner than others, and it answers with no other token.
    head = network.model.lm_head.weight
    head.mul_(torch.empty(len(head), 1).uniform_(0.5, 1.5))[WORDS:] = 0
    # A random MTP layer is never right. One that passes the embedding on often is.
    mtp = network.mtp
    mtp.pre_fc_norm_embedding.weight.zero_()
    mtp.fc.weight.mul_(0.3).add_(2 * torch.eye(*mtp.fc.weight.shape))
    mtp.norm.weight.copy_(network.body.norm.weight)


def _by_expert(name, weight):
    """A layer's stacked experts as views, under the names that single experts have."""
    experts, _, projection = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    return {
        f"{experts}.{expert}.{part}.weight": rows
        for expert, matrix in enumerate(weight)
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def _as_published(network, *, model_slim):
    """The network's tensors by their names in a checkpoint. Qwen stacks experts, but for MTP's."""
    tensors = {}
    for name, weight in network.model.state_dict().items():
        apart = (model_slim or name.startswith("mtp.")) and ".experts." in name
        tensors |= _by_expert(name, weight) if apart else {name: weight}
    return tensors


def _processor():
    """transformers reads any tokenizer of this family as Qwen's, so text is split into bytes."""
    words = [*sorted(ByteLevel.alphabet()), *(f"w{number}" for number in range(256, WORDS))]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: number for number, word in enumerate(words)}, merges=[]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": list(VISION_TOKENS.values())})
    tokenizer.add_tokens(PARSER_TOKENS)
    tokenizer.chat_template = CHAT
    patches = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 65536}}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen3VLVideoProcessor(**patches),
        tokenizer=tokenizer,
        chat_template=CHAT,
    )


def _save_w4a8(network, folder):
    """ModelSlim's layout. Only the routed experts of the model's own layers are quantised."""
    tensors, description = {}, {"version": "1.0.0", "group_size": 0}
    for key, weight in _as_published(network, model_slim=True).items():
        name, _, leaf = key.rpartition(".")
        kind, parts = "FLOAT", {leaf: weight.bfloat16()}
        if ".experts." in name and not name.startswith("mtp."):
            kind, parts = "W4A8_DYNAMIC", quantised._four_bit_parts(name, weight)
        tensors |= {f"{name}.{part}": value.contiguous() for part, value in parts.items()}
        description |= {f"{name}.{part}": kind for part in parts}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / quantised.DESCRIPTION).write_text(json.dumps(description, indent=1))


def _save_bfloat16(network, folder):
    tensors = _as_published(network, model_slim=False)
    tensors = {key: weight.bfloat16() for key, weight in tensors.items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def save(target):
    processor = _processor()
    to_id = processor.tokenizer.convert_tokens_to_ids
    ids = {f"{name}_token_id": to_id(token) for name, token in VISION_TOKENS.items()}
    for name, kind, mlp, save_weights in (
        ("qwen3.5", transformers.Qwen3_5Config, {"intermediate_size": 128}, _save_bfloat16),
        ("qwen3.5-moe", transformers.Qwen3_5MoeConfig, EXPERTS, _save_bfloat16),
        ("qwen3.5-moe-w4a8", transformers.Qwen3_5MoeConfig, EXPERTS, _save_w4a8),
    ):
        torch.manual_seed(0)
        config = kind(text_config=copy.deepcopy(TEXT) | mlp, vision_config=dict(VISION), **ids)
        network = Network(config)
        _randomise(network)
        config.architectures = [type(network.model).__name__]
        config.dtype = config.text_config.dtype = config.vision_config.dtype = torch.bfloat16
        config.save_pretrained(target / name)
        processor.save_pretrained(target / name)
        save_weights(network, target / name)


def load(folder):
    """Float32 on the stored weights. It does not round the activations of 4-bit experts."""
    network = Network(transformers.AutoConfig.from_pretrained(folder))
    stored, model_slim = load_file(folder / WEIGHTS), (folder / quantised.DESCRIPTION).exists()
    for name, weight in _as_published(network, model_slim=model_slim).items():
        values = stored[name]
        if values.dtype == torch.int8:
            halves = torch.stack([values << 4 >> 4, values >> 4], dim=1).flatten(0, 1)
            values = halves * stored[f"{name}_scale"]
        weight.copy_(values)
    return network
