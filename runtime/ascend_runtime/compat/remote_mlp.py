"""Replace each layer's MLP with a call to another device.

Holds for: vLLM 0.35.0.
Why: a decoder layer calls `self.mlp(hidden_states)`, and has no hook for running it elsewhere.
Remove when: decoder layers take their MLP from a registry or a connector.
"""

from collections.abc import Callable, Iterable

import torch


def install(
    mlps: Iterable[torch.nn.Module], remote: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Have every one of these modules answer with `remote(hidden_states)`."""

    def forward(hidden: torch.Tensor, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        # The Transformers backend keeps its rows in a batch of one.
        return remote(hidden) if hidden.dim() == 2 else remote(hidden[0])[None]

    for mlp in mlps:
        mlp.forward = forward


def pass_token_ids(first_mlp: torch.nn.Module, send: Callable[[torch.Tensor], None]) -> None:
    """Call `send` with the token ids that a model gives its MLPs, before the first one runs."""
    first_mlp.register_forward_pre_hook(
        lambda _mlp, _rows, named: send(named["input_ids"]), with_kwargs=True
    )
