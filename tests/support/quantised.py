"""Tiny quantised checkpoints in ModelSlim's layout, and the float32 networks that judge them.

Runs without vLLM or the emulator. Attention's projections are static (W8A8), every MLP is dynamic
(W8A8_DYNAMIC), and the rest stays bfloat16. A DeepSeek has one more layer, which is its MTP block.
A W4A8 checkpoint differs only in its routed experts, of which the MTP block's keep 8 bits.
"""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

DESCRIPTION = "quant_model_description.json"
WEIGHTS = "quant_model_weight_w8a8_dynamic.safetensors"
UNQUANTISED_WEIGHTS = "model.safetensors"
STATIC = (
    *("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "indexer.wq_b"),
    *("q_proj", "k_proj", "v_proj", "o_proj"),
)
_KINDS_OF_AN_MTP_LAYER = {
    "indexer_types": "full",
    "layer_types": "indexed_attention",
    "mlp_layer_types": "sparse",
}


def scheme(module_name):
    if module_name.endswith(STATIC):
        return "W8A8"
    return "W8A8_DYNAMIC" if ".mlp." in module_name and module_name.endswith("_proj") else "FLOAT"


class Experts(nn.ModuleList):
    """One MLP for each expert, which is how checkpoints name them."""

    def forward(self, rows, chosen, weights):
        shares = torch.zeros(len(rows), len(self)).scatter(1, chosen, weights)
        return sum(expert(rows) * shares[:, [i]] for i, expert in enumerate(self))


class Network:
    """transformers' layers, under the names of the checkpoint."""

    def __init__(self, config):
        self.depth, self.has_mtp = config.num_hidden_layers, hasattr(config, "kv_lora_rank")
        config = copy.deepcopy(config)
        config.num_hidden_layers += self.has_mtp
        for name, kind in _KINDS_OF_AN_MTP_LAYER.items():
            if self.has_mtp and getattr(config, name, None):
                getattr(config, name).append(kind)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        self.body = self.model.model
        family = transformers.models
        mlp = (
            family.deepseek_v3.modeling_deepseek_v3.DeepseekV3MLP
            if self.has_mtp
            else family.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP
        )
        for layer in self.body.layers:
            if hasattr(layer.mlp, "experts"):
                experts = range(len(layer.mlp.gate.weight))
                layer.mlp.experts = Experts(
                    mlp(config, config.moe_intermediate_size) for _ in experts
                )
            if self.has_mtp:  # ModelSlim's suppression of outliers leaves a bias on norms.
                layer.input_layernorm.bias = nn.Parameter(torch.zeros(config.hidden_size))
                layer.input_layernorm.register_forward_hook(lambda norm, _, rows: rows + norm.bias)
        if self.has_mtp:
            self._add_mtp_parts(config.hidden_size, config.vocab_size)

    def _add_mtp_parts(self, width, vocabulary):
        self.mtp, norm = self.body.layers[self.depth], type(self.body.norm)
        self.mtp.enorm, self.mtp.hnorm = norm(width), norm(width)
        self.mtp.eh_proj = nn.Linear(2 * width, width, bias=False)
        head = nn.Linear(width, vocabulary, bias=False)
        self.mtp.shared_head = nn.ModuleDict({"norm": norm(width), "head": head})
        self.mtp.embed_tokens = nn.Embedding(vocabulary, width)

    def _through(self, layers, rows):
        count = len(rows)
        angles = self.body.rotary_emb(rows, torch.arange(count)[None])
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        given = {"attention_mask": mask, "position_embeddings": angles}
        for layer in layers:
            output = layer(rows[None], **given)
            if isinstance(output, tuple):  # GLM's layers pass on the keys that they picked.
                output, given["prev_topk_indices"] = output
            rows = output[0]
        return rows

    def hidden(self, ids):
        embedded = self.body.embed_tokens(torch.tensor(ids))
        return self.body.norm(self._through(self.body.layers[: self.depth], embedded))

    def logits(self, ids):
        return self.model.lm_head(self.hidden(ids))

    def drafts(self, hidden, following, count):
        """MTP's next tokens, from each position's hidden state and the token that followed it."""
        if not getattr(self.model.config, "index_share_for_mtp_iteration", False):
            return self._drafts(hidden, following, count)

        def as_for_the_first_draft(_indexer, _inputs, picked):
            first = picked[0, len(hidden) - 1]
            picked[0, len(hidden) :] = first.where(first < len(hidden), first[0])

        with self.mtp.self_attn.indexer.register_forward_hook(as_for_the_first_draft):
            return self._drafts(hidden, following, count)

    def _drafts(self, hidden, following, count):
        mtp, drafts = self.mtp, []
        for _ in range(count):
            embedded = mtp.embed_tokens(torch.tensor([*following, *drafts]))
            embedded[0] = 0
            joined = mtp.eh_proj(torch.cat([mtp.enorm(embedded), mtp.hnorm(hidden)], dim=-1))
            last = mtp.shared_head.norm(self._through([mtp], joined))[-1:]
            drafts.append(int(mtp.shared_head.head(last).argmax()))
            hidden = torch.cat([hidden, last])
        return drafts


def _randomise(network):
    for name, weight in network.model.state_dict().items():
        if name.endswith("bias"):
            weight.normal_(0, 0.1 if "norm" in name else 0.03)
        elif "norm" in name:
            weight.uniform_(0.5, 1.5)
        else:
            wide = any(part in name for part in ("q_b_proj", "kv_", "mlp.gate."))
            weight.normal_(0, 0.6 if "embed" in name else 0.15 if wide else 0.06)
            # Rows of unequal size, so that a scale on the wrong row shows.
            weight.mul_(torch.empty(len(weight), 1).uniform_(0.5, 1.5))
            if "kv_b_proj" in name:  # A wider latent would let attention drown the embedding.
                weight.mul_(32 / weight.shape[1])
    if network.has_mtp:
        # A random MTP layer is never right. One that passes the embedding on often is.
        mtp = network.mtp
        mtp.enorm.weight.fill_(1)
        mtp.eh_proj.weight.mul_(0.1).add_(0.6 * torch.eye(*mtp.eh_proj.weight.shape))
        mtp.embed_tokens.weight.copy_(network.body.embed_tokens.weight)
        mtp.shared_head.norm.weight.copy_(network.body.norm.weight)
        mtp.shared_head.head.weight.copy_(network.model.lm_head.weight)


def _largest_inputs(network):
    """Calibrate the static layers on random text."""
    largest = {}
    for name, module in network.model.named_modules():
        if scheme(name) == "W8A8":
            module.register_forward_pre_hook(
                lambda _, rows, name=name: largest.update({name: rows[0].abs().max()})
            )
    ids = torch.randint(3, network.model.config.vocab_size, (400,)).tolist()
    hidden = network.hidden(ids[:-1])
    if network.has_mtp:
        network.drafts(hidden, ids[1:], 1)
    return largest


def int8_parts(name, weight, largest_input):
    step = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    integers = (weight / step).round().clamp(-127, 127).to(torch.int8)
    parts = {"weight": integers, "weight_scale": step, "weight_offset": torch.zeros_like(step)}
    if largest_input is None:
        return parts
    # Offsets of both signs, so that a bias which is left out or misplaced shows.
    offset = torch.tensor([-9 if "o_proj" in name else 11], dtype=torch.int8)
    scale = (largest_input / 110).bfloat16().view(1)
    return parts | {
        "input_scale": scale,
        "input_offset": offset,
        "deq_scale": scale.float() * step.float().flatten(),
        "quant_bias": (-integers.int().sum(1) * offset).int(),
    }


def _four_bit_parts(name, weight):
    """Two outputs share a byte. `scale_bias` undoes the kernels' shift of their inputs by 8."""
    step = weight.abs().amax(1, keepdim=True) / 7
    integers = (weight / step).round().to(torch.int8)
    # A projection that TP splits by its inputs has the sum in parts, enough for 16 ranks.
    parts = (integers * step).unflatten(1, (16 if name.endswith("down_proj") else 1, -1))
    return {
        "weight": integers[0::2] & 15 | integers[1::2] << 4,
        "weight_scale": step,
        "weight_offset": torch.zeros_like(step),
        "scale_bias": 8 * parts.sum(-1),
    }


def save(config, folder, expert_bits=8, dynamic=False):
    """With `dynamic`, attention's projections are W8A8_DYNAMIC too."""
    torch.manual_seed(0)
    network = Network(config)
    _randomise(network)
    largest = _largest_inputs(network)
    tensors, description = {}, {"model_quant_type": "W8A8_DYNAMIC"}
    for key, weight in network.model.state_dict().items():
        name, _, leaf = key.rpartition(".")
        kind = scheme(name)
        if kind == "FLOAT":
            parts = {leaf: weight if "e_score" in key else weight.bfloat16()}
        elif expert_bits == 4 and ".experts." in name and f"layers.{network.depth}." not in name:
            kind, parts = "W4A8_DYNAMIC", _four_bit_parts(name, weight)
        elif dynamic:
            kind, parts = "W8A8_DYNAMIC", int8_parts(name, weight, None)
        else:
            parts = int8_parts(name, weight, largest.get(name))
        tensors |= {f"{name}.{part}": value.contiguous() for part, value in parts.items()}
        description |= {f"{name}.{part}": kind for part in parts}
    if expert_bits == 4:
        description |= {"version": "1.0.0", "group_size": 0}
    config.dtype, config.architectures = torch.bfloat16, [type(network.model).__name__]
    config.save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1))


def save_unquantised(config, folder):
    """The same network in float32, without the biases that only ModelSlim gives to norms."""
    torch.manual_seed(0)
    network = Network(config)
    _randomise(network)
    tensors = network.model.state_dict()
    config.dtype, config.architectures = torch.float32, [type(network.model).__name__]
    config.save_pretrained(folder)
    kept = {key: tensors[key] for key in tensors if not key.endswith("input_layernorm.bias")}
    save_file(kept, folder / UNQUANTISED_WEIGHTS, {"format": "pt"})


def load(folder):
    """Float32 on rounded weights and activations. It reads no bias that only a kernel needs."""
    network = Network(transformers.AutoConfig.from_pretrained(folder))
    if (folder / UNQUANTISED_WEIGHTS).exists():
        network.model.load_state_dict(load_file(folder / UNQUANTISED_WEIGHTS), strict=False)
        return network
    stored = load_file(folder / WEIGHTS)
    for key, weight in network.model.state_dict().items():
        values = stored[key]
        if len(values) < len(weight):
            values = torch.stack([values << 4 >> 4, values >> 4], dim=1).flatten(0, 1)
        weight.copy_(values.float() * stored.get(f"{key}_scale", torch.ones(1)).float())

    def rounding(name):
        def hook(_module, inputs):
            step, zero = stored.get(f"{name}.input_scale"), stored.get(f"{name}.input_offset", 0)
            step = inputs[0].abs().amax(-1, keepdim=True) / 127 if step is None else step.float()
            return ((inputs[0] / step + zero).round().clamp(-128, 127) - zero) * step

        return hook

    for name, module in network.model.named_modules():
        if scheme(name) != "FLOAT":
            module.register_forward_pre_hook(rounding(name))
    return network
