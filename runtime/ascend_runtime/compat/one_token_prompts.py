"""Keep placeholder drafts out of the recurrent state of a prompt of one token.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: the scheduler pads such a prompt with drafts, so that its step looks like a decode. The runner
still sends it through the prefill kernels, which cannot take the drafts back, so every token after
the first is silently wrong. Here it becomes a decode, from a state of zeros.
Remove when: the scheduler pads only a request that has computed tokens.
"""

from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec


def _clear_states(runner: Any, block_ids: tuple[list[int], ...]) -> None:
    layers = runner.vllm_config.compilation_config.static_forward_context
    for blocks, groups in zip(block_ids, runner.attn_groups, strict=True):
        recurrent = [group for group in groups if isinstance(group.kv_cache_spec, MambaSpec)]
        for name in (name for group in recurrent for name in group.layer_names):
            for states in layers[name].kv_cache:
                states[blocks[0]].zero_()


def install() -> None:
    """Have the model runner of this process treat such prompts as decodes."""
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner

    runner_class: Any = NPUModelRunner
    gather = runner_class.gather_batch_req_state

    def gather_batch_req_state(runner: Any, scheduler_output: Any, dummy_run: bool) -> Any:
        batch, uniform_tokens = gather(runner, scheduler_output, dummy_run)
        drafts = scheduler_output.scheduled_spec_decode_tokens
        for request in scheduler_output.scheduled_new_reqs:
            if request.num_computed_tokens == 0 and drafts.get(request.req_id):
                batch.prefill_runs_as_decode_np[batch.req_ids.index(request.req_id)] = True
                _clear_states(runner, request.block_ids)
        return batch, uniform_tokens

    runner_class.gather_batch_req_state = gather_batch_req_state
