"""How large a role's steps get, and which sizes the engine captures in graphs."""

from typing import Final

from ascend_operator.engines import values
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

TOKENS: Final = "--max-num-batched-tokens"
SEQUENCES: Final = "--max-num-seqs"
DEFAULT_TOKENS: Final = 2048
DEFAULT_SEQUENCES: Final = 256
# Since 0.35, decode graphs are sized in requests and the others in tokens.
DECODE_SIZES: Final = "decode_cudagraph_capture_request_sizes"
PREFILL_SIZES: Final = "prefill_cudagraph_capture_token_sizes"
_MOST_DECODE_REQUESTS = "max_decode_cudagraph_capture_requests"
_MOST_DECODE_TOKENS = "max_decode_cudagraph_capture_tokens"
_MOST_PREFILL_TOKENS = "max_prefill_cudagraph_capture_tokens"
_SEPARATE_SETTINGS = (
    *(DECODE_SIZES, _MOST_DECODE_REQUESTS, _MOST_DECODE_TOKENS),
    *(PREFILL_SIZES, _MOST_PREFILL_TOKENS),
)
_SHARED_SIZES, _MOST_SHARED_TOKENS = "cudagraph_capture_sizes", "max_cudagraph_capture_size"
_LARGEST_DEFAULT_GRAPH = 512


def limits(role: ResolvedRole) -> tuple[int, int]:
    """The most tokens and the most sequences in one step."""
    tokens = role.count(TOKENS) or DEFAULT_TOKENS
    return tokens, role.count(SEQUENCES) or min(DEFAULT_SEQUENCES, tokens)


def step_tokens(role: ResolvedRole) -> int:
    """The tokens that one sequence has in a decode step."""
    drafts = values.as_integer((role.speculation or {}).get("num_speculative_tokens"))
    return 1 + max(0, drafts or 0)


def ffn_peers(service: ResolvedService) -> int:
    """The attention ranks that one FFN rank serves."""
    return max(1, service.roles["decode"].layout.devices // service.roles["ffn"].layout.devices)


def ffn_limits(service: ResolvedService) -> tuple[int, int]:
    """The most rows that an FFN rank gets from all its peers in any step, and in a decode step."""
    decode = service.roles["decode"]
    tokens, sequences = limits(decode)

    def rows(step: int) -> int:
        return ffn_peers(service) * -(-step // decode.layout.tensor)

    return rows(tokens), rows(min(tokens, sequences * step_tokens(decode)))


def _graph_setting(role: ResolvedRole, key: str) -> object:
    """It can be both a flag and a key of --compilation-config."""
    as_flag = role.settings.get(f"--{key.replace('_', '-')}")
    return role.key("--compilation-config", key) if as_flag is None else as_flag


def _number(role: ResolvedRole, key: str) -> int | None:
    return values.as_integer(_graph_setting(role, key))


def listed_capture_sizes(role: ResolvedRole, key: str = _SHARED_SIZES) -> list[int]:
    """The sizes that the manifest lists under this key."""
    listed = _graph_setting(role, key)
    return list(filter(None, map(values.as_integer, listed))) if isinstance(listed, list) else []


def _has_any(role: ResolvedRole, *keys: str) -> bool:
    return any(_graph_setting(role, key) is not None for key in keys)


def chooses_capture_sizes(role: ResolvedRole) -> bool:
    """Whether the manifest says anything about the sizes of the role's graphs."""
    return _has_any(role, _SHARED_SIZES, _MOST_SHARED_TOKENS, *_SEPARATE_SETTINGS)


def _usual_sizes(largest: int) -> list[int]:
    largest = min(largest, 2**16)  # A manifest's number must not decide how long a review takes.
    sizes = (1, 2, 4, *range(8, 256, 8), *range(256, largest, 16))
    return [*(size for size in sizes if size < largest), largest]


def _largest_shared_size(role: ResolvedRole) -> int:
    tokens, sequences = limits(role)
    step = sequences * step_tokens(role)
    # vllm-ascend halves vLLM's default, unless one of the separate settings is given.
    default = min(2 * step if _has_any(role, *_SEPARATE_SETTINGS) else step, _LARGEST_DEFAULT_GRAPH)
    fitting = [size for size in listed_capture_sizes(role) if size <= tokens]
    return max(fitting, default=min(_number(role, _MOST_SHARED_TOKENS) or default, tokens))


def decode_graphs(role: ResolvedRole) -> list[int]:
    """The requests in each decode graph, smallest first, if the role has graphs."""
    (tokens, sequences), each = limits(role), step_tokens(role)
    most = min(sequences, min(tokens, _number(role, _MOST_DECODE_TOKENS) or tokens) // each)
    if listed := listed_capture_sizes(role, DECODE_SIZES):
        counts = [count for count in listed if count <= sequences]
    elif stated := _number(role, _MOST_DECODE_REQUESTS):
        counts = _usual_sizes(stated)
    else:
        largest = _largest_shared_size(role)
        counts = [-(-size // each) for size in listed_capture_sizes(role) or _usual_sizes(largest)]
        counts += [] if chooses_capture_sizes(role) else _usual_sizes(sequences)
        counts = [count for count in counts if count * each <= largest]
    return sorted({min(count, most) for count in counts if min(count, most) > 0})


def largest_step(service: ResolvedService, role: ResolvedRole) -> int:
    """The tokens that the engine prepares for: those of its largest graph, if it has graphs."""
    tokens, sequences = limits(role)
    if service.spec.graph_mode(role.name) == "Eager":
        return sequences * step_tokens(role)
    if not _has_any(role, *_SEPARATE_SETTINGS):
        return _largest_shared_size(role)
    if _has_any(role, PREFILL_SIZES):
        prefill = max(listed_capture_sizes(role, PREFILL_SIZES), default=0)
    elif (stated := _number(role, _MOST_PREFILL_TOKENS)) is not None:
        prefill = stated
    else:
        prefill = _largest_shared_size(role)
    return max(min(prefill, tokens), max(decode_graphs(role), default=1) * step_tokens(role))
