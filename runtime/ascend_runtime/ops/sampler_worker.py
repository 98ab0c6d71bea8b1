"""vllm-ascend's worker for an engine with no FFN role that needs our sampler or a fix."""

from typing import Any

from vllm_ascend.worker.worker import NPUWorker

from ascend_runtime import fatal
from ascend_runtime.compat import cross_attention, one_token_prompts
from ascend_runtime.ops import OperatorError, sampler


class SamplerWorker(NPUWorker):  # type: ignore[misc]
    """Installs the chosen sampler, and reports a refusal as the pod's cause of failure."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.vllm_config.model_config.is_encoder_decoder:
            cross_attention.install()
        if self.vllm_config.model_config.is_hybrid and self.vllm_config.speculative_config:
            one_token_prompts.install()
        try:
            sampler.install_if_chosen(self.vllm_config)
        except OperatorError as error:
            fatal.report(str(error))
            raise
