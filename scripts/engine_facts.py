"""Writes what the pinned engine accepts, for admission. `make generate` runs it on the emulator."""

import argparse
import ast
import dataclasses
import enum
import inspect
import json
import sys
import types
import typing
from pathlib import Path
from typing import Any

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "text", list: "list"}
# Fields that the engine fills in for itself.
_INTERNAL = ("_", "target_", "draft_model_config", "draft_parallel_config")


def _parses(action: argparse.Action, sample: str) -> Any:
    try:
        return action.type(sample) if callable(action.type) else sample
    except (argparse.ArgumentTypeError, ValueError, TypeError):
        return None


def _kind(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "switch"
    if action.nargs in ("+", "*"):
        return "list"
    if _parses(action, "{}") not in (None, "{}") or _parses(action, "[]") == []:
        return "json"
    for kind, sample in (("size", "2k"), ("number", "0.5"), ("integer", "2000")):
        if isinstance(_parses(action, sample), int | float):
            return kind
    return "text"


def _shape(annotation: Any) -> Any:
    """A dict of keys, a list of choices, or the name of a type."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _shape(parts[0])
    if origin is typing.Literal:
        return sorted(parts, key=str)
    if origin in (typing.Union, types.UnionType):
        shapes = [_shape(part) for part in parts if part is not type(None)]
        if all(isinstance(shape, list) for shape in shapes):
            return sorted({choice for shape in shapes for choice in shape}, key=str)
        return shapes[0] if len(shapes) == 1 else "any"
    if hasattr(annotation, "__pydantic_fields__") and dataclasses.is_dataclass(annotation):
        fields = annotation.__pydantic_fields__
        return {
            name: _shape(fields[name].annotation)
            for name in sorted(fields)
            if fields[name].init is not False and not name.startswith(_INTERNAL)
        }
    return _SCALARS.get(origin or annotation, "any")


def _config_fields() -> dict[str, Any]:
    """The configuration field behind each flag, where their names agree."""
    from vllm import config

    classes = ("Model", "Cache", "Scheduler", "Parallel", "LoRA", "Load", "MultiModal", "Vllm")
    fields = {
        name: field
        for kind in classes
        for name, field in getattr(config, f"{kind}Config").__pydantic_fields__.items()
    }
    return fields | {"kv_cache_dtype": fields["cache_dtype"]}


def _constraints(field: Any, kind: str) -> dict[str, Any]:
    found = {
        bound: getattr(item, bound)
        for item in field.metadata
        for bound in ("gt", "ge", "lt", "le")
        if hasattr(item, bound)
    }
    shape = _shape(field.annotation)
    if kind == "json" and isinstance(shape, dict):
        found["keys"] = shape
    elif kind == "text" and isinstance(shape, list):
        found["choices"] = shape
    elif isinstance(field.annotation, type) and issubclass(field.annotation, enum.IntEnum):
        found["choices"] = [str(member.value) for member in field.annotation]
    return found


def _flags(parser: argparse.ArgumentParser, engine_flags: set[str]) -> dict[str, Any]:
    flags, fields = {}, _config_fields()
    for action in parser._actions:
        if not action.option_strings or action.dest == "help":
            continue
        name = next(option for option in action.option_strings if option.startswith("--"))
        flag: dict[str, Any] = {"kind": _kind(action)}
        if others := [option for option in action.option_strings if option != name]:
            flag["also"] = others
        if action.dest in fields:
            flag |= _constraints(fields[action.dest], flag["kind"])
        if action.choices:
            flag["choices"] = sorted(map(str, action.choices))
        if name not in engine_flags:
            flag["server"] = True
        flags[name] = flag
    return flags


def _additional_config() -> tuple[dict[str, Any], list[str]]:
    """The keys that a user may give, and those that are taken and then thrown away."""
    from vllm_ascend import ascend_config

    # The keys that bypass AscendConfig are a local variable of this function.
    (set_aside,) = (
        ast.literal_eval(node.value)
        for node in ast.walk(ast.parse(inspect.getsource(ascend_config.init_ascend_config)))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_NON_USER_INPUT_KEYS"
    )
    fields, scheduler = _shape(ascend_config.AscendConfig), _shape(ascend_config.SchedulerConfig)
    read_apart = {
        **{key: shape for key, shape in scheduler.items() if key in set_aside},
        **dict.fromkeys(("enable_flashcomm1", "enable_kvpp", "refresh"), "boolean"),
        **dict.fromkeys(("dump_config_path", "gdn_prefill_backend", "kda_prefill_backend"), "text"),
        "dump_config": "any",
        "scheduler_config": scheduler,
        "sparse_kv_offload_config": _shape(ascend_config.SparseKVOffloadConfig),
        "finegrained_tp_config": _shape(ascend_config.FinegrainedTPConfig),
        "xlite_graph_config": _shape(ascend_config.XliteGraphConfig),
        "dynamic_spec_config": _shape(ascend_config.DynamicSpecConfig),
    }
    keys = {key: shape for key, shape in fields.items() if key not in set_aside} | read_apart
    return keys, sorted(key for key in set_aside - keys.keys() if not key.startswith("_"))


def collect() -> dict[str, Any]:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.platforms import current_platform
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.transformers_utils.config import _CONFIG_REGISTRY
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    engine = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    additional, discarded = _additional_config()
    return {
        "flags": _flags(serve, set(engine._option_string_actions)),
        "additional_config": additional,
        "discarded_additional_config": discarded,
        "architectures": sorted(ModelRegistry.get_supported_archs()),
        "model_types": sorted({*CONFIG_MAPPING_NAMES, *_CONFIG_REGISTRY}),
        "quantization": sorted(
            set(current_platform.supported_quantization) & set(QUANTIZATION_METHODS)
        ),
        "reasoning_parsers": sorted(ReasoningParserManager.list_registered()),
        "tool_parsers": sorted(ToolParserManager.list_registered()),
    }


def text(facts: dict[str, Any]) -> str:
    """One entry to a line, so that an upgrade's diff reads well."""
    sections = []
    for name, content in facts.items():
        if isinstance(content, dict):
            lines = [f"{json.dumps(key)}: {json.dumps(content[key])}" for key in sorted(content)]
            sections.append(f'"{name}": {{\n' + ",\n".join(lines) + "\n}")
        else:
            sections.append(f'"{name}": {json.dumps(content, indent=0)}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(text(collect()))
