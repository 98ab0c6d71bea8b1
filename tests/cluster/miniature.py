"""A shipped example with every flag, option and variable, at sizes that the emulator can serve."""

import json
from pathlib import Path

import yaml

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


def spec_of(example, checkpoint):
    """The spec of `examples/EXAMPLE.yaml`, on a checkpoint of the claim `models`."""
    spec = yaml.safe_load((EXAMPLES / f"{example}.yaml").read_text())["spec"]
    spec["model"] |= {"uri": f"pvc://models/{checkpoint}", "maxLength": _LENGTH}
    for role in filter(None, map(spec.get, ("prefill", "decode", "ffn"))):
        if "replicas" in role:
            role["replicas"] = 1
        sizes = role["parallelism"]
        if "tensor" in sizes:
            sizes |= {"tensor": _RANKS, "data": 1}
        else:
            sizes["data"] = _RANKS
        role["args"] = list(map(_shrunk_argument, role["args"]))
        for variable in role.get("env", ()):
            if variable["name"] == "OMP_NUM_THREADS":
                variable["value"] = "1"
    return spec
