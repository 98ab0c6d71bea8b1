"""Token counts as one engine would report them, when several engines shared the work."""

import re

from ascend_runtime.kube import Object

_CACHE_COUNTS = ("cached_tokens", "created_cache_tokens")
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d+)')
# An answer has its usage before or after its data.
_NEAR_END_BYTES = 1024


def take_cache_counts(usage: Object, of_prefill: Object) -> None:
    """Put prefill's cache hits into decode's usage, which counts the whole transfer as a hit."""
    if details := usage.get("prompt_tokens_details"):
        known = of_prefill.get("prompt_tokens_details") or {}
        for name in _CACHE_COUNTS:
            if details.get(name) is not None:
                details[name] = known.get(name) or 0


def add_carried(usage: Object, tokens: int, reasoning_tokens: int) -> None:
    """Count as output those tokens that a continued stream carried in its prompt."""
    usage["prompt_tokens"] -= tokens
    usage["completion_tokens"] += tokens
    if details := usage.get("prompt_tokens_details"):
        room = usage["prompt_tokens"]
        for name in _CACHE_COUNTS:
            if details.get(name):
                details[name] = min(details[name], room)
                room -= details[name]
    if details := usage.get("completion_tokens_details"):
        details["reasoning_tokens"] = (details.get("reasoning_tokens") or 0) + reasoning_tokens


def total_of(usages: dict[int, Object], choices_per_prompt: int) -> Object:
    """Add up the usages of a request's choices, by index. Each prompt counts once."""
    by_prompt: dict[int, Object] = {}
    for index, usage in usages.items():
        prompt = index // choices_per_prompt
        # The choice that prefill took first filled the cache for the others.
        by_prompt[prompt] = min(by_prompt.get(prompt, usage), usage, key=cached_tokens_of)
    total: Object = {}
    for side, counted in (("prompt", by_prompt), ("completion", usages)):
        total[f"{side}_tokens"] = sum(usage[f"{side}_tokens"] for usage in counted.values())
        for usage in counted.values():
            for name, count in (usage.get(f"{side}_tokens_details") or {}).items():
                details = total.setdefault(f"{side}_tokens_details", {})
                details[name] = count + (details.get(name) or 0) if type(count) is int else count
    total["total_tokens"] = total["prompt_tokens"] + total["completion_tokens"]
    return total


def cached_tokens_of(usage: Object) -> int:
    """The prompt tokens that came from the prefix cache; 0 if the engine does not say."""
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def usage_of_pooling(body: bytes | bytearray) -> Object:
    """The prompt tokens of a pooling answer, found without parsing megabytes of numbers."""
    for part in (body[-_NEAR_END_BYTES:], body[:_NEAR_END_BYTES]):
        if found := _PROMPT_TOKENS.search(part):
            return {"prompt_tokens": int(found[1])}
    return {}
