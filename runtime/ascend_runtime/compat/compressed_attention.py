"""Give each micro-batch of DeepSeek-V4 its own attention metadata and its own rows for MTP.

Holds for: vllm-ascend 0.35.0rc1.
Why: its metadata builders keep slots, positions and the kernels' plans in buffers of their own,
and rotary angles in global ones, so building the second micro-batch overwrites the first one's.
The model leaves its last hidden states for MTP at the start of one buffer, for either half.
Remove when: Ascend picks a builder and those buffers by the micro-batch.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.forward_context import ForwardContext
from vllm.v1.worker.ubatching import dbo_current_ubatch_token_offset
from vllm_ascend.attention.dsa_v1 import AscendDSABackend, AscendDSASWABackend
from vllm_ascend.ops import rope_dsv4

from ascend_runtime.compat import kv_lengths

Groups = list[list[Any]]


def is_used(groups: Groups) -> bool:
    """Tell whether these attention groups are DeepSeek-V4's."""
    return any(issubclass(group.backend, AscendDSABackend) for each in groups for group in each)


def only_windows(groups: Groups) -> Groups:
    """Return the groups that a draft layer needs. All windows share the first one's plan."""
    return [[group for group in each if group.backend is AscendDSASWABackend] for each in groups]


def with_own_builder(group: Any) -> Any:
    """Copy an attention group, so that building with one leaves the other's metadata intact."""
    assert group.kernel_block_table is None, "Both halves would map their blocks into one table"
    twin = copy.copy(group)
    twin.metadata_builders = [
        type(first)(first.kv_cache_spec, first.layer_names, first.vllm_config, first.device)
        for first in group.metadata_builders[:1]
    ]
    return twin


def _place_rows_for_mtp(body: Any) -> None:
    """Have each half leave its last hidden states where its tokens lie in the whole batch."""
    whole: torch.Tensor = body._mtp_hidden_buffer

    # The model's one write lies between these two hooks, where the halves do not take turns.
    def from_own_first_row(*_call: Any) -> None:
        body._mtp_hidden_buffer = whole[dbo_current_ubatch_token_offset() :]

    def from_the_start(*_call: Any) -> None:
        body._mtp_hidden_buffer = whole

    body.layers[-1].register_forward_hook(from_own_first_row)
    body.norm.register_forward_hook(from_the_start)


class Halves:
    """Stands in for the model's state while the halves of a step are prepared.

    Building the metadata is half of a replay's work on the host, and a split step would do it
    twice. It derives from tensors whose addresses last, so a split graph builds its own, as
    vllm-ascend's graph of several draft steps does.
    """

    def __init__(self, state: Any, groups: Groups, is_replay: Callable[[], bool]) -> None:
        self._state, self._is_replay = state, is_replay
        self._groups = groups, [list(map(with_own_builder, each)) for each in groups]
        angles = rope_dsv4._ROPE_STATE.runtime_buffer
        second_angles = {
            kind: {name: (cos.clone(), sin.clone()) for name, (cos, sin) in buffers.items()}
            for kind, buffers in angles.items()
        }
        self._angles = angles, second_angles
        # By half: the call that built its metadata last.
        self._builds: dict[int, Callable[[], dict[str, Any]]] = {}
        if state.model.get_mtp_target_hidden_states() is not None:
            _place_rows_for_mtp(state.model.model)

    def prepare_attn(self, batch: Any, *args: Any, ubatch_idx: int, **kwargs: Any) -> Any:
        """Build one half's metadata, unless its graph will."""
        if self._is_replay():
            return {}
        kv_lengths.reslice(batch)
        self._builds[ubatch_idx] = partial(self._build, ubatch_idx, batch, *args, **kwargs)
        return self._builds[ubatch_idx]()

    def _build(self, half: int, *args: Any, **kwargs: Any) -> dict[str, Any]:
        *inputs, _groups, cache = args
        rope_dsv4._ROPE_STATE.runtime_buffer = self._angles[half]
        try:
            built: dict[str, Any] = self._state.prepare_attn(
                *inputs, self._groups[half], cache, **kwargs
            )
        finally:
            rope_dsv4._ROPE_STATE.runtime_buffer = self._angles[0]
        return built

    def build_in_graph(self, contexts: list[ForwardContext]) -> None:
        """Build both halves' metadata again within a capture, ahead of the first layer."""
        for half, context in enumerate(contexts):
            context.attn_metadata = built = self._builds[half]()
            starts = [metadata.req_metadata.start_pos for metadata in built.values()]
            # A request that only pads a replay has no length, and so starts before position 0.
            # vllm-ascend mends that by the number of real requests, which a graph cannot know.
            for start in {id(each): each for each in starts if each is not None}.values():
                start.clamp_(min=0)
