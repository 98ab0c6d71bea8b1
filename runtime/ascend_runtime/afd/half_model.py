"""Builds and loads only one side's half of vLLM's own model class."""

import copy
from typing import Any, Literal

import torch
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_loader, register_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture

from ascend_runtime.afd import engine_config
from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.compat import partial_weights, skipped_modules, transformers_backend

Side = Literal["attention", "ffn"]


def load_only(side: Side, config: VllmConfig) -> None:
    """Have the worker's next `load_model` build this side, with the loader that the user chose."""
    family = engine_config.family(config)
    is_skipped = family.is_ffn if side == "attention" else family.is_attention_only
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
                skipped_modules.skipping(model_class, is_skipped),
                transformers_backend.skipping(model_class, is_skipped),
            ):
                model = super().create_model(vllm_config, model_config, prefix)
            partial_weights.keep(
                model, lambda weight: family.is_ffn_weight(weight) == (side == "ffn")
            )
            return model

    config.load_config.load_format = f"{side}-half"
    register_model_loader(config.load_config.load_format)(HalfLoader)


def mlps(model: torch.nn.Module, config: VllmConfig, metrics: Metrics) -> list[torch.nn.Module]:
    """Each layer's FFN, after checking that the model really came apart there."""
    family = engine_config.family(config)
    for name, weight in model.named_parameters():
        if family.is_ffn_weight(name):
            metrics.ffn_weight_bytes += weight.nbytes
        else:
            metrics.attention_weight_bytes += weight.nbytes
    found = [module for name, module in model.named_modules() if family.is_ffn(name)]
    layers = config.model_config.hf_text_config.num_hidden_layers
    if len(found) != layers or (metrics.ffn_weight_bytes and metrics.attention_weight_bytes):
        raise AfdError(
            f"{type(model).__name__} with load format {config.load_config.load_format} "
            "did not split into attention and FFN weights."
        )
    return found
