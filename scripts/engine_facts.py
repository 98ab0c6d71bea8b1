"""Prints what the pinned engine accepts, for admission. Runs on the emulated NPU: `make generate`."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any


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
    if _parses(action, "{}") not in (None, "{}"):
        return "json"
    for kind, sample in (("size", "2k"), ("number", "0.5"), ("integer", "2000")):
        if isinstance(_parses(action, sample), int | float):
            return kind
    return "text"


def _flags(parser: argparse.ArgumentParser, engine_flags: set[str]) -> dict[str, Any]:
    flags = {}
    for action in parser._actions:
        if not action.option_strings or action.dest == "help":
            continue
        name = next(option for option in action.option_strings if option.startswith("--"))
        flag: dict[str, Any] = {"kind": _kind(action)}
        if others := [option for option in action.option_strings if option != name]:
            flag["also"] = others
        if action.choices:
            flag["choices"] = sorted(map(str, action.choices))
        if name not in engine_flags:
            flag["server"] = True
        flags[name] = flag
    return flags


def collect() -> dict[str, Any]:
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    engine = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    from vllm_ascend.ascend_config import AscendConfig

    return {
        "flags": _flags(serve, set(engine._option_string_actions)),
        "additional_config": sorted(field.name for field in dataclasses.fields(AscendConfig)),
        "architectures": sorted(ModelRegistry.get_supported_archs()),
        "quantization": sorted(
            set(current_platform.supported_quantization) & set(QUANTIZATION_METHODS)
        ),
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
