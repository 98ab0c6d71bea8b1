"""Turns one `vllm serve` command into the fields of one role."""

import contextlib
import json
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, Final

from ascend_operator.admission import owned_flags
from ascend_operator.admission.review import review
from ascend_operator.api.base import Object
from ascend_operator.api.roles import ROLES
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Timeouts
from ascend_operator.cli.commands.importing.expansion import SEARCH_PATHS
from ascend_operator.cli.commands.importing.shell import Command
from ascend_operator.cli.commands.importing.unknowns import Place, Unknowns, is_known, shown
from ascend_operator.cli.errors import UnreadableError
from ascend_operator.engines import args, values
from ascend_operator.engines.profile import EngineProfile
from ascend_operator.facts import location
from ascend_operator.facts.json_reading import as_object
from ascend_operator.plan import kv_pool, sources

# A field of the spec, such as ("model", "dtype") or ("decode", "args", "--seed").
Path = tuple[str, ...]

_SIZES: Final = {
    "--data-parallel-size": "data",
    "--tensor-parallel-size": "tensor",
    "--pipeline-parallel-size": "pipeline",
    "--prefill-context-parallel-size": "prefillContext",
    "--decode-context-parallel-size": "decodeContext",
}
_KV_SIZES: Final = {
    "data": "dp_size",
    "tensor": "tp_size",
    "pipeline": "pp_size",
    "prefillContext": "pcp_size",
    "decodeContext": "dcp_size",
}
_KV_ROLES: Final = {kind.kv_role: name for name, kind in ROLES.items() if kind.kv_role}
_RANKS: Final = ("--data-parallel-rank", "--data-parallel-start-rank", "--node-rank")
_DBO: Final = {
    "--enable-dbo": "enabled",
    "--dbo-decode-token-threshold": "decodeTokenThreshold",
    "--dbo-prefill-token-threshold": "prefillTokenThreshold",
}
_DTYPES: Final = {"auto": None, "half": "float16", "float": "float32"}
_GRAPH_MODES: Final = {"NONE": "Eager", "FULL_DECODE_ONLY": "FullDecodeOnly"}
_HUB_TOKENS: Final = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "MODELSCOPE_API_TOKEN")
_DROPPING_RULES: Final = ("args-owned", "env-owned", "env-secret")
_POOL_VARIABLES: Final = (
    "PYTHONHASHSEED",
    "MMC_LOCAL_CONFIG_PATH",
    "MOONCAKE_CONFIG_PATH",
    "MOONCAKE_MASTER",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE",
)
# The engine and its libraries read variables that begin so, even if the script uses them too.
_LIBRARY_PREFIXES: Final = (
    *(
        "ACL",
        "ASCEND",
        "ATB",
        "CANN",
        "GLOO",
        "HCCL",
        "HF",
        "LCCL",
        "LD",
        "MC",
        "MKL",
        "MODELSCOPE",
    ),
    *("MOONCAKE", "NPU", "OMP", "PYTHON", "PYTORCH", "TASK_QUEUE", "TORCH", "TRITON", "VLLM"),
)
# These name a folder, a port or an address of the host, which each rank often has to itself.
HOST_VARIABLE: Final = re.compile(
    r"(\w+_)?(DIR|PATH|ROOT|PORT|IP|ADDR|ADDRESS|IFNAME|NIC|NIC_NAME|NETWORK_CARD_NAME)"
)
_LONGEST_STARTUP: Final = Timeouts.model_json_schema()["properties"]["startupSeconds"]["maximum"]
_OFFLOADING: Final = "PreemptOffloadConnector"
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Context:
    """What the command line says for every script."""

    profile: EngineProfile
    unknowns: Unknowns
    # From --model and --draft-model.
    model_uri: str | None
    draft_uri: str | None


@dataclass
class Launch:
    """What one command asks for."""

    place: Place
    role: str = "decode"
    # Whether it starts an instance or joins one. None if its rank is an argument of the script.
    leads: bool | None = True
    fields: dict[Path, Any] = field(default_factory=dict)
    # The fields that must refer to a Secret, each with the Secret's key.
    secrets: dict[Path, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    own_variables: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


class _Reader:
    """Each step takes its flags and variables away. What is left becomes `args` and `env`."""

    def __init__(self, command: Command, context: Context) -> None:
        self.launch, self._context = Launch(command.place), context
        self._flags = args.settings(command.words, context.profile)
        for flag in [f for f, v in self._flags.items() if args.is_unset(f, v, context.profile)]:
            # For others, no value can differ from the default.
            if owned_flags.is_owned(flag) or context.profile.flags[flag]["kind"] == "json":
                del self._flags[flag]
        self._variables, self._used = dict(command.environment), command.used
        # Each folder of weights as the script names it, and as a pod has it if it is mounted.
        self._folders: dict[str, str | None] = {}
        # The sizes that the KV configuration declares for this role.
        self._declared: Object = {}
        for argument in args.split(command.words, context.profile):
            self._check_words(argument)

    def _refuse(self, cause: str, fix: str, value: object = None) -> UnreadableError:
        """If `value` is not resolved, that is the real cause."""
        place = self.launch.place
        own = UnreadableError(place.source, cause, fix, place.line)
        return next(self._context.unknowns.within(value), own)

    def _check_words(self, argument: args.Argument) -> None:
        """A word that no flag takes must not vanish with a flag that is dropped."""
        taken = 0 if argument.kind == "switch" else 1
        if argument.kind == "list" and argument.name:
            return
        if stray := argument.values[taken:]:
            if argument.name and len(stray) == 1 and not self._flags.keys() & {"", "--model"}:
                self._flags[""] = stray
                return
            cause = f"{argument.name or 'The model'} is followed by a word that it does not take."
            raise self._refuse(cause, "Remove it, or put the value in quotes.", stray)
        if taken and not argument.values:
            raise self._refuse(f"{argument.name} has no value.", "Give it one.")

    def _set(self, value: Any, *path: str) -> None:
        if value is not None:
            self.launch.fields[path] = value

    def _remark(self, text: str) -> None:
        self.launch.remarks.append(text)

    def _object(self, flag: str) -> Object:
        value = self._flags.get(flag, {})
        if not is_known(value):
            # A number may be an unresolved variable, outside quotes. A port, for one, is dropped.
            with contextlib.suppress(ValueError, RecursionError):
                quoted = re.sub(r'"\s*:\s*(\ue000\d+\ue001)', r'":"\1"', value)
                value = self._flags[flag] = json.loads(quoted)
        if isinstance(value, dict):
            return value
        fix = "Write it in single quotes, with double quotes inside."
        try:
            json.loads(str(value))
        except (ValueError, RecursionError) as failure:
            raise self._refuse(f"{flag} is not JSON: {failure}.", fix, value) from None
        raise self._refuse(f"{flag} is not a JSON object.", fix)

    def _take_key(self, flag: str, key: str) -> Any:
        value = self._object(flag).pop(key, None)
        if value is not None and not self._flags[flag]:
            del self._flags[flag]
        return value

    def _uri(self, written: str, option: str) -> str:
        if written.startswith("/") and is_known(written):
            self._remark(
                f"{written} must be on every node, as it became a hostpath:// URI. {option}"
            )
            return f"hostpath://{written}"
        if _REPOSITORY.fullmatch(written):
            mirrored = values.is_true(self._variables.get("VLLM_USE_MODELSCOPE"))
            return f"{'modelscope' if mirrored else 'hf'}://{written}"
        cause = f"{shown(written)!r} is neither an absolute path nor a hub's org/name."
        raise self._refuse(cause, option)

    def _mounted(self, written: str, uri: str, mount_point: str) -> None:
        where = location.parse(uri)
        if written and where and not _REPOSITORY.fullmatch(written):
            in_pod = None if where.on_hub else where.as_engine_sees_it(mount_point)
            self._folders[posixpath.normpath(written)] = in_pod

    def _in_pod(self, value: Any) -> Any:
        """A value with each path into a folder of weights as the pod has it."""
        if isinstance(value, dict):
            return {key: self._in_pod(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._in_pod(item) for item in value]
        if isinstance(value, str):
            path = posixpath.normpath(value)
            # A draft can lie inside the model's folder.
            for folder, in_pod in sorted(self._folders.items(), reverse=True):
                if in_pod and f"{path}/".startswith(f"{folder}/"):
                    return in_pod + path.removeprefix(folder)
        return value

    def _without_pool(self, config: Object) -> Object:
        """Turn a KV pool's connector into spec.kvPool, and return the other connector, if any."""
        parts = [config]
        if config.get("kv_connector") == "MultiConnector":
            extra = config.get("kv_connector_extra_config")
            listed = extra.get("connectors") if isinstance(extra, dict) else None
            parts = listed if isinstance(listed, list) else []
        names = [str(as_object(part).get("kv_connector")) for part in parts]
        others = [
            as_object(part)
            for part, name in zip(parts, names, strict=True)
            if name not in (kv_pool.CONNECTOR, _OFFLOADING)
        ]
        if len(others) == len(parts) or len(others) > 1:
            return config
        if _OFFLOADING in names:
            self._remark(f"{_OFFLOADING} is left out, so a preempted request is computed again.")
        if kv_pool.CONNECTOR in names:
            self._pool()
        return others[0] if others else {}

    def _pool(self) -> None:
        self._set({}, "kvPool")
        self._remark(
            f"{kv_pool.CONNECTOR} became spec.kvPool, without its settings: the operator runs the "
            "pool's master, and gives the pool to the role that reads prompts. Set its size there."
        )
        for name in _POOL_VARIABLES:
            if self._variables.pop(name, None) is not None:
                self.launch.dropped.append(name)

    def kv_transfer(self) -> None:
        flag = "--kv-transfer-config"
        config = self._object(flag)
        self._flags.pop(flag, None)
        if not (config := self._without_pool(config)):
            return
        if (role := str(config.pop("kv_role", None))) not in _KV_ROLES:
            cause = f"Its kv_role is {role[:40]!r}, which is neither prefill's nor decode's."
            raise self._refuse(cause, f"Write kv_producer or kv_consumer, or remove {flag}.", role)
        self.launch.role = _KV_ROLES[role]
        self._set(config.pop("kv_connector", None), "kvTransfer", "connector")
        extra = config.pop("kv_connector_extra_config", None) or {}
        if not isinstance(extra, dict):
            raise self._refuse("kv_connector_extra_config is not an object.", "Correct it.", extra)
        for key, value in extra.items():
            if key in _KV_ROLES.values() and isinstance(value, dict):
                self._declared = value if key == self.launch.role else self._declared
                value = {k: v for k, v in value.items() if k not in _KV_SIZES.values()} or None
            self._set(value, "kvTransfer", "extraConfig", key)
        self.launch.dropped += [f"{flag}.{key}" for key in config]

    def ffn(self) -> None:
        """Read afd-plugin's settings, and DBO's."""
        afd = self._take_key("--additional-config", "afd")
        if isinstance(afd, dict):
            if afd.pop("role", None) == "ffn":
                self.launch.role = "ffn"
            fused = "camp2p" in str(afd.pop("connector", "")).lower()
            self._set("CAMP2P" if fused else "P2P", "ffn", "connector")
            self.launch.dropped += [f"--additional-config.afd.{key}" for key in afd]
        for flag, name in _DBO.items():
            self._set(self._flags.pop(flag, None), "decode", "dbo", name)

    def model(self) -> None:
        flags, context = self._flags, self._context
        written = flags.pop("--model", None) or "".join(flags.get("", ()))
        flags.pop("", None)
        revision = flags.pop("--revision", None)
        if not (uri := context.model_uri):
            uri = self._uri(written, "Give --model for another place, such as pvc://claim/path.")
            uri += f"@{revision}" if revision and not uri.startswith("hostpath") else ""
        self._set(uri, "model", "uri")
        self._mounted(written, uri, sources.MOUNT_POINTS[0])
        name, *aliases = flags.pop("--served-model-name", None) or [None]
        if unresolved := next(context.unknowns.within(aliases), None):
            raise unresolved
        if aliases:
            self._remark(f"A service has one model name, so these are gone: {', '.join(aliases)}.")
        self._set(name, "model", "servedName")
        if name is None and written and is_known(written):
            self._set(written, "defaultName")
        dtype = flags.pop("--dtype", None)
        self._set(_DTYPES.get(str(dtype), dtype), "model", "dtype")
        self._set(flags.pop("--quantization", None), "model", "quantization")
        self._set(flags.pop("--trust-remote-code", None) or None, "model", "trustRemoteCode")
        length = flags.pop("--max-model-len", None)
        if length in (-1, "auto"):
            self._remark("--max-model-len cannot follow free memory here. Set model.maxLength.")
        elif self.launch.role != "ffn":
            self._set(length, self.launch.role, "maxLength")

    def further_weights(self) -> None:
        """Read the draft model and the LoRA adapters."""
        draft = self._flags.get("--spec-model") or self._object("--speculative-config").get("model")
        if isinstance(draft, str) and (
            "/" in draft or self._context.draft_uri or not is_known(draft)
        ):
            self._flags.pop("--spec-model", None)
            self._take_key("--speculative-config", "model")
            option = "Give --draft-model for another place."
            uri = self._context.draft_uri or self._uri(draft, option)
            self._set(uri, "model", "draftUri")
            if posixpath.normpath(draft) not in self._folders:
                self._mounted(draft, uri, sources.MOUNT_POINTS[1])
        adapters = []
        for module in self._flags.pop("--lora-modules", ()):
            try:
                given = json.loads(module) if module.startswith("{") else None
                name, path = (given["name"], given["path"]) if given else module.split("=", 1)
            except (ValueError, KeyError, RecursionError):
                cause = "An item of --lora-modules has no name or no path."
                raise self._refuse(cause, "Write name=path.", module) from None
            uri = self._uri(str(path), "For another place, edit spec.model.adapters.")
            adapters.append({"name": name, "uri": uri})
            self._flags.pop("--enable-lora", None)
        self._set(adapters or None, "model", "adapters")

    def layout(self) -> None:
        flags, role = self._flags, self.launch.role
        for flag, name in _SIZES.items():
            size = flags.pop(flag, 1)
            declared = values.as_integer(self._declared.get(_KV_SIZES.get(name, "")))
            if declared and not is_known(size):
                size = declared
                self._remark(f"{role}'s {flag} is {size}, as its KV configuration declares.")
            elif declared and declared != size:
                self._remark(
                    f"{role}'s {flag} is {size}, not the {declared} of its KV configuration."
                )
            self._set(size, role, "parallelism", name)
        self._set(flags.pop("--enable-expert-parallel", False), role, "parallelism", "expert")
        ranks = [flags.get(flag, 0) for flag in _RANKS]
        if flags.get("--headless") or any(rank for rank in ranks if is_known(rank)):
            self.launch.leads = False
        elif not all(map(is_known, ranks)):
            self.launch.leads = None

    def graph_mode(self) -> None:
        role, asked = self.launch.role, self._take_key("--compilation-config", "cudagraph_mode")
        if unresolved := next(self._context.unknowns.within(asked), None):
            raise unresolved
        eager = self._flags.pop("--enforce-eager", False)
        mode = "Eager" if eager else _GRAPH_MODES.get(str(asked or "").upper())
        if role != "ffn":
            self._set(mode, role, "graphMode")
        if role != "ffn" and mode is None:
            self._remark(
                f"{role} ran in {asked or 'the default'} graph mode, and now has the default of "
                f"spec.{role}.graphMode, which is Eager or FullDecodeOnly."
            )

    def runtime(self) -> None:
        variables = self._variables
        if (runner := variables.pop("VLLM_USE_V2_MODEL_RUNNER", None)) is not None:
            self._set({"0": "V1", "1": "V2"}.get(runner, runner), "runtime", "modelRunner")
        if seconds := variables.pop("VLLM_ENGINE_READY_TIMEOUT_S", None):
            if (values.as_integer(seconds) or 0) > _LONGEST_STARTUP:
                self._remark(f"An instance gets {_LONGEST_STARTUP} s to start, not {seconds}.")
                seconds = str(_LONGEST_STARTUP)
            self._set(values.as_integer(seconds) or seconds, "timeouts", "startupSeconds")
        if self._flags.get("--disable-log-stats"):
            self._set(0, "timeouts", "stallSeconds")
            self._remark("With --disable-log-stats, the check for a stalled engine is off.")
        if "--config" in self._flags:
            raise self._refuse("--config names a file of flags.", "Write them in the command.")
        for path, key, names in (
            (("router", "apiKeySecret"), "api-key", ("--api-key", "VLLM_API_KEY")),
            (("model", "tokenSecret"), "hub-token", ("--hf-token", *_HUB_TOKENS)),
        ):
            for name in names:
                if self._flags.pop(name, None) or variables.pop(name, None):
                    self.launch.secrets[path] = key
        if variables.pop("VLLM_USE_MODELSCOPE", None):
            self.launch.dropped.append("VLLM_USE_MODELSCOPE")
        for name in SEARCH_PATHS:
            if not is_known(variables.get(name)):
                self._remark(
                    f"{name}={shown(variables.pop(name))} is left out: no shell extends a variable "
                    "in a pod. Put it in the image, or write its whole value in env."
                )

    def _verdicts(self) -> dict[str, str]:
        """Ask admission which of the remaining flags and variables are owned, or secret."""
        role = {
            "args": list(self._flags),
            "env": [{"name": name, "value": v[:80]} for name, v in self._variables.items()],
        }
        probe = {"accelerator": "A3", "model": {"uri": "pvc://models"}, "decode": role}
        found = {}
        for finding in review("probe", probe, Site(), None).errors:
            item = re.fullmatch(r"spec\.decode\.(args|env)\[(\d+)\]", finding.field)
            if item and finding.rule in _DROPPING_RULES:
                names = self._flags if item[1] == "args" else self._variables
                found[list(names)[int(item[2])]] = finding.rule
        return found

    def _is_the_scripts_own(self, name: str) -> bool:
        """Scripts export their own settings too, such as a MODEL_PATH."""
        is_read = name.startswith(_LIBRARY_PREFIXES) or self._context.profile.has(name)
        return name in self._used and not is_read and name not in SEARCH_PATHS

    def rest(self) -> None:
        role, verdicts = self.launch.role, self._verdicts()
        verdicts.pop("--disable-log-stats", None)
        for flag, value in self._flags.items():
            # An FFN rank has no API server, and its batch limits follow from decode's.
            serving = self._context.profile.flags.get(flag, {}).get("server")
            derived = serving or flag in ("--max-num-batched-tokens", "--max-num-seqs")
            if flag in verdicts or (role == "ffn" and derived):
                self.launch.dropped.append(flag)
                continue
            self._set(in_pod := self._in_pod(value), role, "args", flag)
            is_path = isinstance(value, str) and value.startswith(("/", "./")) and value != "/"
            if is_path and in_pod == value and not value.startswith(sources.MOUNT_POINTS):
                self._remark(f"{flag} names {shown(value)}. Mount it through {role}'s podTemplate.")
        for name, value in self._variables.items():
            if verdicts.get(name) == "env-secret":
                self.launch.secrets[role, "env", name] = name
            elif name in verdicts:
                self.launch.dropped.append(name)
            elif self._is_the_scripts_own(name):
                self.launch.own_variables.append(name)
            elif not is_known(in_pod := self._in_pod(value)) and HOST_VARIABLE.fullmatch(name):
                self._remark(f"{name}={shown(value)} is left out, as it belongs to the host.")
            else:
                self._set(in_pod, role, "env", name)


def read(command: Command, context: Context) -> Launch:
    """Sort a command's flags and variables into fields, `args`, `env` and what is dropped."""
    reader = _Reader(command, context)
    # The first two find the role, which the others need.
    reader.kv_transfer()
    reader.ffn()
    reader.model()
    reader.further_weights()
    reader.layout()
    reader.graph_mode()
    reader.runtime()
    reader.rest()
    return reader.launch
