"""What the controller tells the router about an engine, in an annotation of its pod."""

from typing import Final

import msgspec

from ascend_runtime import contract

TRAITS_ANNOTATION: Final = f"{contract.GROUP}/traits"


class EngineTraits(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The facts about one engine that decide which requests it may get."""

    adapters: tuple[str, ...] = ()
    # The settings that keep a decode engine from serving such requests without prefill.
    obstacle_to_prompts: str | None = None
    obstacle_to_audio: str | None = None
    # It fails a request whose prefix the KV pool has lost, instead of computing the prefix.
    fails_on_lost_prefix: bool = False

    def obstacle_to(self, reason: str) -> str | None:
        return self.obstacle_to_audio if reason == "audio" else self.obstacle_to_prompts
