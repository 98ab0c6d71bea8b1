"""A shipped example with every flag, option and variable, at sizes that the emulator can serve."""

import json
from pathlib import Path

import yaml

from tests.support import models

EXAMPLES = Path(__file__).parents[2] / "examples"
# Each size is cut to at most this. Two ranks keep every kind of parallelism on.
_FLAG_LIMITS = {"--max-num-seqs": 4, "--max-num-batched-tokens": 256}
_RANKS = 2
_BALANCING_STEPS = {"window_size": 3, "step_interval": 4}
_LENGTH = 1024


def _shrunk_argument(argument):
    flag, _, value = argument.partition("=")
    if flag in _FLAG_LIMITS:
        return f"{flag}={min(int(value), _FLAG_LIMITS[flag])}"
    if flag == "--additional-config":
        options = json.loads(value)
        for name, size in (sizes := options.get("finegrained_tp_config", {})).items():
            sizes[name] = min(size, _RANKS)
        return f"{flag}={json.dumps(options)}"
    if flag == "--eplb-config":
        return f"{flag}={json.dumps(json.loads(value) | _BALANCING_STEPS)}"
    return argument


def _shrunk_sizes(sizes):
    """Data parallelism stays only where a role has no other kind."""
    others = {kind: _RANKS for kind in ("tensor", "pipeline", "prefillContext") if kind in sizes}
    return sizes | others | {"data": 1 if others else _RANKS}


def _shrunk_variables(role, checkpoint):
    for variable in role.get("env", ()):
        if variable["name"] == "OMP_NUM_THREADS":
            yield variable | {"value": "1"}
        elif variable["name"] != "VLLM_PP_LAYER_PARTITION":
            yield variable
        elif "pipeline" in role["parallelism"]:
            config = json.loads((models.folder() / checkpoint / "config.json").read_text())
            layers = config.get("text_config", config)["num_hidden_layers"]
            yield variable | {"value": f"{layers - 1},1"}


def spec_of(example, checkpoint, **parallelism):
    """The spec of `examples/EXAMPLE.yaml`, on a checkpoint of the claim `models`.

    A role that is named takes that parallelism in place of its own.
    """
    spec = yaml.safe_load((EXAMPLES / f"{example}.yaml").read_text())["spec"]
    spec["model"] |= {"uri": f"pvc://models/{checkpoint}", "maxLength": _LENGTH}
    for name in spec.keys() & {"prefill", "decode", "ffn"}:
        role = spec[name]
        if "replicas" in role:
            role["replicas"] = 1
        role["parallelism"] = parallelism.get(name) or _shrunk_sizes(role["parallelism"])
        role["args"] = list(map(_shrunk_argument, role["args"]))
        role["env"] = list(_shrunk_variables(role, checkpoint))
    return spec
