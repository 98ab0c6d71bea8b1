"""The published deployments that `init` starts from: the manifests in `examples/`."""

from pathlib import Path
from typing import Final

import ascend_operator
from ascend_operator.api.base import Object
from ascend_operator.cli.manifests import reading
from ascend_operator.facts.model import Shape

# The example for each model, by its architecture, layers and hidden size.
BY_MODEL: Final = {
    ("DeepseekV3ForCausalLM", 61, 7168): "deepseek-r1-2p1d",
    ("DeepseekV4ForCausalLM", 43, 4096): "deepseek-v4-flash-1p1d",
    ("GlmMoeDsaForCausalLM", 78, 6144): "glm-5.2-1m",
    ("KimiK25ForConditionalGeneration", 61, 7168): "kimi-k2.5-2p1d",
    ("Qwen2_5_VLForConditionalGeneration", 28, 3584): "qwen2.5-vl-1p1d",
    ("Qwen3MoeForCausalLM", 94, 4096): "qwen3-235b",
    ("Qwen3VLMoeForConditionalGeneration", 94, 4096): "qwen3-vl-235b",
}


def _folder() -> Path:
    """The copy in an installed package, or else the checkout's own."""
    package = Path(ascend_operator.__file__).parent
    bundled = package / "bundled" / "examples"
    return bundled if bundled.is_dir() else package.parents[1] / "examples"


def published_for(shape: Shape) -> tuple[str, Object] | None:
    """The name and the spec of the recipe for a model of this shape, if there is one."""
    name = BY_MODEL.get((shape.architecture or "", shape.layers or 0, shape.hidden or 0))
    return (name, reading.load(str(_folder() / f"{name}.yaml"))[0]["spec"]) if name else None
