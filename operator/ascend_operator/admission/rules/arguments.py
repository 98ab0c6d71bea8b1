"""Engine arguments

`args` are read as vLLM's parser reads them, so a rule holds for every spelling of a flag.
"""

import json
import operator
import re
from collections.abc import Iterator
from itertools import islice

from ascend_operator.admission import other_releases, owned_flags
from ascend_operator.admission.findings import MOST_OF_A_KIND, Findings, Rule, correction, quote
from ascend_operator.admission.misfits import misfits
from ascend_operator.engines import args
from ascend_operator.engines.args import Argument
from ascend_operator.engines.values import unstorable
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

SYNTAX = Rule("args-syntax", "Each item is one word, and each flag has the values that it takes.")
UNKNOWN = Rule("args-unknown", "The engine has each flag.", waivable=True)
VALUE = Rule(
    "args-value",
    "Each value has its flag's type and range, and a JSON flag has only known keys.",
    waivable=True,
)
REPEATED = Rule("args-repeated", "No flag is given again in a way that discards its first value.")
OWNED = Rule("args-owned", "No flag sets what the operator derives from the manifest.")
SECRET = Rule("args-secret", "No key or token is written in `args`.")
PLUGIN = Rule(
    "parser-plugin",
    "In 0.23, a rank whose reasoning parser comes from a plugin fits one pod.",
    waivable=True,
)
RESET = Rule("args-reset", "No flag is one that vllm-ascend resets or discards.", waivable=True)

_SECRETS = {"--api-key": "spec.router.apiKeySecret", "--hf-token": "spec.model.tokenSecret"}
_RESET_FLAGS = (
    "--all2all-backend",
    "--attention-backend",
    "--disable-cascade-attn",
    "--enable-layerwise-nvtx-tracing",
    "--mm-encoder-attn-backend",
    "--numa-bind-cpus",
    "--numa-bind-nodes",
    "--ray-workers-use-nsight",
)
_RESET_KEYS = {
    "--attention-config": (
        "backend",
        "disable_flashinfer_q_quantization",
        "flash_attn_max_num_splits_for_cuda_graph",
        "flash_attn_version",
        "use_trtllm_attention",
    ),
    "--compilation-config": ("use_inductor_graph_partition",),
    "--speculative-config": ("quantization",),
}
_BACKEND_SETTINGS = ("--attention-backend", "--attention-config.backend")
_BOUNDS = {
    "gt": (operator.gt, "above"),
    "ge": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "le": (operator.le, "at most"),
}
_FLAG_THEN_SPACE = re.compile(r"--?[A-Za-z][\w.-]* ")
_PARSER_PLUGINS = {
    "--reasoning-parser": "--reasoning-parser-plugin",
    "--tool-call-parser": "--tool-parser-plugin",
}


def _syntax(argument: Argument) -> tuple[str, str] | None:
    """Values are never quoted here, as they may be secrets."""
    name, values = argument.name, argument.values
    if not name:
        return "It follows no flag.", "Start with a flag. The operator writes vllm serve MODEL."
    if not argument.known:
        return None
    if argument.keys and argument.kind != "json":
        return f"{name} has no keys.", "Remove the part after the dot."
    if argument.kind == "switch":
        fix = "Remove the value. To turn a switch off, write --no- before its name."
        return (f"{name} takes no value.", fix) if values else None
    if not values:
        return f"{name} has no value.", f"Write {name}=VALUE."
    if len(values) > 1 and (argument.kind != "list" or "=" in argument.words[0]):
        return f"{name} is followed by {len(values)} words.", "Keep its value in one item."
    if fault := unstorable(args.value_of(argument), name, len(argument.keys)):
        return f"The value of {name} cannot be stored. {fault[1]}", "Correct it."
    if unstorable(None, name, len(argument.keys)):
        return f"{name} has too many keys.", "Correct it."
    return None


def _json_fault(name: str, text: object) -> tuple[str, str]:
    cause = "it is another kind of value"
    try:
        json.loads(str(text))
    except json.JSONDecodeError as failure:
        cause = f"{failure.msg[0].lower()}{failure.msg[1:]} at character {failure.pos + 1}"
    except (ValueError, RecursionError):
        cause = "it is too large"
    fix = """No shell reads it: write {"key": value} with straight double quotes only."""
    return f"{name} takes a JSON object: {cause}.", fix


def _value_faults(role: ResolvedRole, name: str, value: object) -> Iterator[tuple[str, str]]:
    profile = role.profile
    flag = profile.flags[name]
    kind = flag["kind"]
    choices = None if _PARSER_PLUGINS.get(name) in role.settings else profile.choices(name)
    if kind == "json":
        listed = name.startswith("--allowed-") and isinstance(value, list)
        if not (isinstance(value, dict) or listed or name == "--pt-load-map-location"):
            yield _json_fault(name, value)
        elif name == "--additional-config" and isinstance(value, dict):
            kept = {k: v for k, v in value.items() if k not in profile.discarded_additional_config}
            yield from misfits(kept, profile.additional_config, name, profile)
        elif "keys" in flag:
            whole = role.speculation if name == "--speculative-config" else value
            yield from misfits(whole, flag["keys"], name, profile)
    elif kind in ("integer", "number", "size"):
        if not isinstance(value, int | float):
            wanted = "a number" if kind == "number" else "a whole number"
            yield f"{name} takes {wanted}, not {quote(value)}.", "Write it in plain digits."
            return
        for bound, (holds, words) in _BOUNDS.items():
            if bound in flag and not holds(value, flag[bound]):
                yield f"{name} is {value}.", f"Make it {words} {flag[bound]}."
    elif choices and kind == "text":
        yield from misfits(value, choices, name, profile)


def _repeats(role: ResolvedRole) -> Findings:
    earlier: dict[str, list[Argument]] = {}
    for argument in (found for found in role.arguments if found.known):
        for other in earlier.setdefault(argument.name, []):
            if argument.keys and other.keys:
                # vLLM gathers dotted keys by spelling, and the last spelling wins.
                short = {not found.words[0].startswith("--") for found in (argument, other)}
                same_key = argument.keys == other.keys and not argument.keys[-1].endswith("+")
                lost = len(short) > 1 or (same_key and argument.values != other.values)
            else:
                same = args.value_of(argument) == args.value_of(other)
                lost = bool(argument.keys or other.keys) or not same
            if lost:
                yield REPEATED.at(
                    f"spec.{role.name}.args[{argument.position}]",
                    f"{argument.name} is also at item {other.position}, and vLLM keeps only one.",
                    "Give it once, with all its values.",
                )
                break
        if all(argument.words != other.words for other in earlier[argument.name]):
            earlier[argument.name].append(argument)


def _keeps_backend(role: ResolvedRole, backend: str) -> bool:
    user = dict(role.profile.behaviour.attention_backends).get(backend.upper())
    return backend.lower() == "auto" or bool(
        user and (role.shape.model_type or user).startswith(user)
    )


def _resets(role: ResolvedRole) -> Findings:
    discarded = {"--additional-config": role.profile.discarded_additional_config}
    found = [(flag, flag, role.settings.get(flag)) for flag in _RESET_FLAGS]
    for flag, keys in (_RESET_KEYS | discarded).items():
        found += [(flag, f"{flag}.{key}", role.key(flag, key)) for key in keys]
    for flag, setting, value in found:
        if value and not (setting in _BACKEND_SETTINGS and _keeps_backend(role, str(value))):
            yield RESET.at(role.field(flag), f"vllm-ascend discards {setting}.", "Remove it.")


def _separated(role: ResolvedRole) -> tuple[list[Argument], list[int]]:
    """The arguments as they were meant, and the items that hold a flag together with its value.

    Each such item is reported, and then checked as if it were written well.
    """
    words = role.engine.args
    joined = {
        index: word.split(maxsplit=1)
        for index, word in enumerate(words)
        if _FLAG_THEN_SPACE.match(word)
    }
    if not joined:
        return role.arguments, []
    mended = ["=".join(joined.get(index, [word])) for index, word in enumerate(words)]
    return args.split(mended, role.profile), list(joined)


def _flags(role: ResolvedRole) -> Findings:
    checked, profile = set(), role.profile
    arguments, joined = _separated(role)
    for argument in arguments:
        name, field = argument.name, f"spec.{role.name}.args[{argument.position}]"
        if name in _SECRETS:
            message = f"{name} would show the secret to whoever can read the pod."
            yield SECRET.at(field, message, f"Put it in a Secret, and set {_SECRETS[name]}.")
            continue
        if owned_flags.is_owned(name):
            yield OWNED.at(field, f"The operator decides {name}.", owned_flags.fix(role, argument))
            continue
        settings = role.settings
        if argument.position in joined:
            fix = f"Write {name}=VALUE, with one flag to an item and no quotes for a shell."
            yield SYNTAX.at(field, f"{quote(name)} shares an item with other words.", fix)
            settings = args.settings(argument.words, profile)
            if unstorable(settings, name) or argument.kind == "switch":
                continue
        elif fault := _syntax(argument):
            yield SYNTAX.at(field, *fault)
            continue
        if not argument.known:
            message = f"vllm-ascend {profile.release} has no flag {quote(name)}."
            guess = correction(name, profile.flags, "Remove it, or write it in full.")
            yield UNKNOWN.at(field, message, other_releases.fix(profile, name) or guess)
            if unstorable(args.settings(argument.words, profile), name):
                yield SYNTAX.at(field, "Its value cannot be stored.", "Correct it.")
        elif name not in checked and name in settings:
            checked.add(name)
            faults = islice(_value_faults(role, name, settings[name]), MOST_OF_A_KIND)
            yield from (VALUE.at(field, *fault) for fault in faults)


def _owned_by_other_fields(service: ResolvedService, role: ResolvedRole) -> Findings:
    graph_mode = service.spec.graph_mode(role.name) if role.kind.serves else "Eager"
    wanted = "NONE" if graph_mode == "Eager" else "FULL_DECODE_ONLY"
    flag = "--compilation-config"
    if (mode := role.key(flag, "cudagraph_mode")) is not None and str(mode).upper() != wanted:
        message = f"cudagraph_mode is {quote(mode)}, and the operator sets {wanted} for this role."
        field = f"{owned_flags.leader_of(role)}.graphMode"
        fix = f"Remove the key, and set {field} to Eager or FullDecodeOnly."
        yield OWNED.at(role.field(flag), message, fix)
    compiles = ("3", "VLLM_COMPILE")
    mode = role.key(flag, "mode")
    if mode is not None and str(mode).upper() not in (
        ("0", "NONE") if wanted == "NONE" else ("0", "NONE", *compiles)
    ):
        message = (
            f"vllm-ascend turns compilation mode {quote(mode)} off with graphMode {graph_mode}."
        )
        yield RESET.at(role.field(flag), message, "Remove the key.")
    if service.spec.model.adapters:
        for flag in (f for f in ("--lora-modules", "--enable-lora") if f in role.settings):
            if role.settings[flag] is not True:
                message = f"With spec.model.adapters, the operator decides {flag}."
                yield OWNED.at(
                    role.field(flag), message, "Remove it, and list every adapter there."
                )
    if role.settings.get("--disable-log-stats") and service.spec.timeouts.stall_seconds:
        yield OWNED.at(
            role.field("--disable-log-stats"),
            "--disable-log-stats hides the counts that tell a stalled engine from a busy one.",
            "Remove it, or set spec.timeouts.stallSeconds to 0.",
        )


def check_layout(service: ResolvedService, role: ResolvedRole) -> Findings:
    """Check that every pod of a rank can find the reasoning parser."""
    profile, flag = role.profile, "--reasoning-parser-plugin"
    parser = role.settings.get("--reasoning-parser")
    if profile.behaviour.headless_imports_parser or flag not in role.settings or not parser:
        return
    spans_pods = role.layout.devices_per_rank > service.pool.devices_per_node
    if spans_pods and parser not in profile.reasoning_parsers:
        message = f"A rank spans pods, and in {profile.release} only its first imports the plugin."
        yield PLUGIN.at(role.field(flag), message, "Use a built-in parser, or a later release.")


def check(service: ResolvedService) -> Findings:
    """Check each role's `args` against the release's parser."""
    for role in service.roles.values():
        yield from _flags(role)
        yield from _repeats(role)
        yield from _resets(role)
        yield from _owned_by_other_fields(service, role)
