"""Writes each release's profile from its source. `make generate` runs this on the emulator.

With no argument it starts one process for each release. Given a folder, it writes there the
profile of the release that it imports.
"""

import argparse
import ast
import dataclasses
import enum
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import sys
import types
import typing
from pathlib import Path
from typing import Any

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "text", list: "list"}
# Fields that the engine fills in for itself.
_INTERNAL = ("_", "target_", "draft_model_config", "draft_parallel_config")
_ROOT = Path(__file__).parents[1]
_POOLING_KINDS = (
    *("EMBEDDING", "LATE_INTERACTION", "REWARD"),
    *("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"),
)


def _parses(action: argparse.Action, sample: str, refused: Any = None) -> Any:
    try:
        return action.type(sample) if callable(action.type) else sample
    except (argparse.ArgumentTypeError, ValueError, TypeError):
        return refused


def _is_optional(action: argparse.Action) -> bool:
    """Whether the word None stands for no value."""
    takes_one = action.nargs in (None, "?") and callable(action.type)
    return takes_one and _parses(action, "None", refused=True) in (None, "")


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
        # The parser also takes spellings that the action hides from its help.
        spellings = [word for word, its in parser._option_string_actions.items() if its is action]
        if others := [word for word in spellings if word != name]:
            flag["also"] = others
        if action.dest in fields:
            flag |= _constraints(fields[action.dest], flag["kind"])
        if action.choices:
            flag["choices"] = sorted(map(str, action.choices))
        if _is_optional(action):
            flag["optional"] = True
        if name not in engine_flags:
            flag["server"] = True
        flags[name] = flag
    _add_registered_choices(flags)
    return flags


def _add_registered_choices(flags: dict[str, Any]) -> None:
    """Later releases type these as any text, and check them against a registry."""
    from vllm.config import cache, speculative

    if hasattr(cache, "KV_CACHE_DTYPES"):
        flags["--kv-cache-dtype"]["choices"] = sorted(cache.KV_CACHE_DTYPES)
    if hasattr(speculative, "registered_speculative_methods"):
        built_in = typing.get_args(speculative.SpeculativeMethod)
        methods = sorted({*built_in, *speculative.registered_speculative_methods()})
        flags["--spec-method"]["choices"] = methods
        flags["--speculative-config"]["keys"]["method"] = methods


def _folder(package: str) -> Path:
    return Path(importlib.import_module(package).__file__).parent


def _found_in(folder: Path, pattern: str) -> list[Any]:
    texts = (path.read_text() for path in folder.rglob("*.py"))
    return sorted({found for text in texts for found in re.findall(pattern, text)})


def _keys_without_schema() -> dict[str, Any]:
    """Older releases take --additional-config apart with `get`, a class for each nested key."""
    from vllm_ascend import ascend_config

    def keys_of(reader: type) -> dict[str, str]:
        parameters = inspect.signature(reader).parameters.values()
        names = (
            *re.findall(r'\.get\(\s*"(\w+)"', inspect.getsource(reader)),
            *getattr(reader, "_defaults", ()),
            *(found.name for found in parameters if found.default not in (None, found.empty)),
        )
        return dict.fromkeys(sorted(names), "any")

    readers = {name.lower(): value for name, value in vars(ascend_config).items()}
    read = r'additional_config(?:\.get\(\s*|\[|,\n\s*)"(\w+)"'
    return {
        key: keys_of(reader) if (reader := readers.get(key.replace("_", ""))) else "any"
        for key in _found_in(_folder("vllm_ascend"), read)
    }


def _additional_config() -> tuple[dict[str, Any], list[str]]:
    """The keys that a user may give, and those that are taken and then thrown away."""
    from vllm_ascend import ascend_config

    if not dataclasses.is_dataclass(ascend_config.AscendConfig):
        return _keys_without_schema(), []
    # The keys that bypass AscendConfig are a local variable of this function.
    (listed,) = (
        node.value.elts
        for node in ast.walk(ast.parse(inspect.getsource(ascend_config.init_ascend_config)))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_NON_USER_INPUT_KEYS"
    )
    set_aside = {item.value for item in listed if isinstance(item, ast.Constant)}
    fields, scheduler = _shape(ascend_config.AscendConfig), _shape(ascend_config.SchedulerConfig)
    sections = {
        "dynamic_spec_config": "DynamicSpecConfig",
        "eplb_config": "EplbConfig",
        "finegrained_tp_config": "FinegrainedTPConfig",
        "scheduler_config": "SchedulerConfig",
        "sparse_kv_offload_config": "SparseKVOffloadConfig",
        "xlite_graph_config": "XliteGraphConfig",
    }
    read_apart = {
        **{key: shape for key, shape in scheduler.items() if key in set_aside},
        **dict.fromkeys(("enable_flashcomm1", "enable_kvpp", "refresh"), "boolean"),
        **dict.fromkeys(("dump_config_path", "gdn_prefill_backend", "kda_prefill_backend"), "text"),
        "dump_config": "any",
        **{
            key: _shape(getattr(ascend_config, name))
            for key, name in sections.items()
            if key in fields
        },
    }
    if any(isinstance(item, ast.Starred) for item in listed):
        from vllm_ascend.observability.runtime_config import ADDITIONAL_CONFIG_STRIP_KEYS

        read_apart |= dict.fromkeys(ADDITIONAL_CONFIG_STRIP_KEYS, "any")
    keys = {key: shape for key, shape in fields.items() if key not in set_aside} | read_apart
    return keys, sorted(key for key in set_aside - keys.keys() if not key.startswith("_"))


def _variables() -> list[str]:
    """All that vllm-ascend reads, and those of vLLM's own."""
    from vllm import envs

    read = r'os\.(?:getenv\(|environ\.get\(|environ\[)\s*"([A-Z][A-Z0-9_]+)"'
    vllms = (*envs.environment_variables, *_found_in(_folder("vllm"), read))
    own = _found_in(_folder("vllm_ascend"), read)
    return sorted({*own, *(name for name in vllms if name.startswith("VLLM_"))})


def _runners() -> list[str]:
    """The default comes first."""
    worker = _folder("vllm_ascend") / "worker"
    present = {
        "V1": (worker / "model_runner_v1.py").exists(),
        "V2": "falling back to v1 model runner" not in (worker / "worker.py").read_text(),
    }
    return [name for name in present if present[name]]


def _quantization_schemes() -> dict[str, list[str]]:
    """By backend and kind of layer. One process imports only its own chip's, so they are read."""
    ascend = _folder("vllm_ascend")
    return {
        f"{backend} {layer}": _found_in(folder, rf'@register_scheme\("(\w+)", "{layer}"\)')
        for backend, folder in (("standard", ascend / "quantization"), ("310p", ascend / "_310p"))
        for layer in ("linear", "moe")
    }


def _pooling_architectures() -> list[str]:
    from vllm.model_executor.models import registry

    pooling = {name for kind in _POOLING_KINDS for name in getattr(registry, f"_{kind}_MODELS")}
    return sorted(pooling - {*registry._TEXT_GENERATION_MODELS, *registry._MULTIMODAL_MODELS})


def serve_parser() -> tuple[Any, argparse.ArgumentParser]:
    """The `vllm serve` command, and the parser of its arguments."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # In 0.23 the quantisation methods cannot be the first to import the operators.
    importlib.import_module("vllm_ascend.ops")
    command, parser = ServeSubcommand(), FlexibleArgumentParser()
    return command, command.subparser_init(parser.add_subparsers())


def collect() -> dict[str, Any]:
    """The fields of an `EngineProfile`, for the release that this process imports."""
    _, serve = serve_parser()
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm import ModelRegistry
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.platforms import current_platform
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.transformers_utils.config import _CONFIG_REGISTRY
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    engine = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    additional, discarded = _additional_config()
    return {
        "runners": _runners(),
        "kv_connectors": sorted(KVConnectorFactory._registry),
        "flags": _flags(serve, set(engine._option_string_actions)),
        "additional_config": additional,
        "discarded_additional_config": discarded,
        "variables": _variables(),
        "architectures": sorted(ModelRegistry.get_supported_archs()),
        "pooling_architectures": _pooling_architectures(),
        "model_types": sorted({*CONFIG_MAPPING_NAMES, *_CONFIG_REGISTRY}),
        "quantization": sorted(
            set(current_platform.supported_quantization) & set(QUANTIZATION_METHODS)
        ),
        "quantization_schemes": _quantization_schemes(),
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


def _write_all() -> None:
    sys.path[:0] = [str(_ROOT)]
    from ascend_runtime import pins
    from tests.support import releases

    command = [sys.executable, __file__, _ROOT / "operator/ascend_operator/engines/profiles"]
    for release in (pins.VLLM_ASCEND, *releases.OTHERS):
        subprocess.run(command, env=os.environ | releases.variables(release), check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        name = importlib.metadata.version("vllm-ascend")
        Path(sys.argv[1], f"{name}.json").write_text(text(collect()))
    else:
        _write_all()
