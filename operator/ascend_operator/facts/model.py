"""What inspection keeps of a model's files. Revisions store it, and it must stay under 4 KB."""

from pydantic import ConfigDict, Field

from ascend_operator.api.base import Model


class _Stored(Model):
    # Another release of the operator may have written it.
    model_config = ConfigDict(extra="ignore", protected_namespaces=())


class Schemes(_Stored):
    """How a checkpoint is quantised, in vllm-ascend's names, such as W8A8_DYNAMIC."""

    linear: list[str] = Field(default_factory=list)
    experts: list[str] = Field(default_factory=list)
    # What the checkpoint calls itself, which need not be the scheme of any layer.
    overall: str | None = None
    cache: str | None = None
    # Weights in a row that share a scale.
    group_size: int | None = None


class Shape(_Stored):
    """The language model, from config.json. None is a value that the file does not state."""

    architecture: str | None = None
    model_type: str | None = None
    # Differs from `model_type` where the language model is part of a larger one.
    text_model_type: str | None = None
    dtype: str | None = None
    remote_code: bool = False
    multimodal: bool = False

    layers: int | None = None
    hidden: int | None = None
    vocabulary: int | None = None
    tied_embeddings: bool | None = None
    positions: int | None = None
    rope_type: str | None = None
    rope_factor: float | None = None
    # Layers for multi-token prediction, which only speculative decoding loads.
    prediction_layers: int | None = None
    # The tokens that the checkpoint's own DSpark draft proposes at once.
    draft_block: int | None = None

    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    # Each query comes with a gate of its own width.
    gated_attention: bool = False
    query_rank: int | None = None
    latent_rank: int | None = None
    rotary_size: int | None = None
    key_size: int | None = None
    value_size: int | None = None
    output_rank: int | None = None
    output_groups: int | None = None
    index_top_k: int | None = None
    index_size: int | None = None
    # The sum, over the layers that cache index keys, of 1 / compression ratio.
    index_layers: float | None = None
    # The sum over layers of 1 / compression ratio, where the cache is compressed.
    compressed_layers: float | None = None
    # Layers with a recurrent state in place of a KV cache. The model is then "hybrid".
    linear_layers: int | None = None
    linear_key_heads: int | None = None
    # In one such layer: the width of all its keys and of all its values, and its state's size.
    linear_keys: int | None = None
    linear_values: int | None = None
    state_size: int | None = None
    state_dtype: str | None = None
    # Layers that have only an FFN, where each layer does one job, as in Nemotron-H.
    ffn_only_layers: int | None = None
    sliding_layers: int | None = None
    window: int | None = None

    intermediate: int | None = None
    # Some key mentions experts, though perhaps none that is read here.
    mentions_experts: bool = False
    experts: int | None = None
    experts_per_token: int | None = None
    expert_intermediate: int | None = None
    # The width of an expert's input, where rows are projected down before they reach it.
    expert_hidden: int | None = None
    # Stated only where the file lists which layers have experts.
    expert_layers: int | None = None
    # An FFN has two matrices, not three.
    ungated: bool = False
    shared_experts: int | None = None
    shared_intermediate: int | None = None
    leading_dense_layers: int | None = None
    expert_layer_step: int | None = None

    quantization: str | None = None
    weight_bits: int | None = None
    expert_bits: int | None = None
    block_scales: bool = False
    # The side of an fp8 scale's block.
    scale_block: int | None = None
    static_activations: bool = False
    # From config.json. If it is set, the engine does not read quant_model_description.json.
    schemes: Schemes | None = None

    @property
    def dense(self) -> bool:
        return self.layers is not None and not self.experts and not self.mentions_experts

    @property
    def hybrid(self) -> bool:
        return bool(self.linear_layers)

    @property
    def latent_attention(self) -> bool:
        return self.latent_rank is not None or self.compressed_layers is not None

    @property
    def sparse_attention(self) -> bool:
        """An indexer over an uncompressed cache, which vllm-ascend calls SFA."""
        return self.index_top_k is not None and self.compressed_layers is None

    @property
    def longest_request(self) -> int | None:
        """These kinds of RoPE scaling are already counted in the stated positions."""
        counted = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
        if self.positions is None:
            return None
        if self.rope_type in counted or "gemma3" in (self.model_type or ""):
            return self.positions
        return int(self.positions * (self.rope_factor or 1))


class ModelSlim(_Stored):
    """From quant_model_description.json: the mean bits of a weight, by the kind of layer."""

    experts: float | None = None
    attention: float | None = None
    feed_forward: float | None = None
    quantised_cache: bool = False
    schemes: Schemes | None = None


class Checkpoint(_Stored):
    """One folder or hub repository: a model or a draft."""

    shape: Shape = Field(default_factory=Shape)
    weight_bytes: int | None = None
    # None where only a config.json was given. An index can state the size of absent weights.
    has_weights: bool | None = None
    model_slim: ModelSlim | None = None
    # Its modules.json has a Sentence Transformers pooling module, so vLLM runs it for pooling.
    pools: bool = False


class ModelFacts(Checkpoint):
    """The served model, with its draft."""

    draft: Checkpoint | None = None
    # The hub commits that were read.
    commit: str | None = None
    draft_commit: str | None = None
    # By each hub adapter's URI.
    adapter_commits: dict[str, str] | None = None
