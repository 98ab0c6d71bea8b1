"""Builds and loads only one side's half of vLLM's own model class."""

import copy
import re
from typing import Any, Literal

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader, register_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture

from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.compat import partial_weights, skipped_modules, transformers_backend

Side = Literal["attention", "ffn"]

_MLP = re.compile(r"layers\.\d+\.mlp$")
_FFN_WEIGHT = re.compile(r"layers\.\d+\.mlp\.")
_NOT_BUILT = {"attention": _MLP, "ffn": re.compile(r"(\.self_attn|embed_tokens|lm_head)$")}


def _side_of(weight: str) -> Side:
    return "ffn" if _FFN_WEIGHT.search(weight) else "attention"


def load_only(side: Side, config: VllmConfig) -> None:
    """Have the worker's next `load_model` build this side, with the loader that the user chose."""
    chosen = copy.copy(config.load_config)
    base: Any = type(get_model_loader(chosen))

    class HalfLoader(base):
        def __init__(self, _load_config: Any) -> None:
            super().__init__(chosen)

        def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            if model_config.runner_type == "draft":  # It stays whole, beside attention.
                return super().create_model(vllm_config, model_config, prefix)
            model_class = get_model_architecture(model_config)[0]
            with (
                skipped_modules.skipping(model_class, _NOT_BUILT[side]),
                transformers_backend.skipping(model_class, _NOT_BUILT[side]),
            ):
                model = super().create_model(vllm_config, model_config, prefix)
            partial_weights.keep(model, lambda weight: _side_of(weight) == side)
            return model

    config.load_config.load_format = f"{side}-half"
    register_model_loader(config.load_config.load_format)(HalfLoader)


def mlps(model: torch.nn.Module, config: VllmConfig, metrics: Metrics) -> list[torch.nn.Module]:
    """Each layer's `mlp`, after checking that the model really came apart there."""
    for name, weight in model.named_parameters():
        if _side_of(name) == "ffn":
            metrics.ffn_weight_bytes += weight.nbytes
        else:
            metrics.attention_weight_bytes += weight.nbytes
    found = [module for name, module in model.named_modules() if _MLP.search(name)]
    layers = config.model_config.hf_text_config.num_hidden_layers
    if len(found) != layers or (metrics.ffn_weight_bytes and metrics.attention_weight_bytes):
        raise AfdError(
            f"{type(model).__name__} with load format {config.load_config.load_format} "
            "did not split into attention and FFN weights."
        )
    return found
