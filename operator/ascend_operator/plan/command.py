"""The command and variables of each engine pod. Everything here derives from the spec."""

import json
from typing import Any, Final

from ascend_operator.api.roles import ROLES
from ascend_operator.api.spec import Parallelism
from ascend_operator.engines import args
from ascend_operator.engines.profile import SHARED_WITH_FFN
from ascend_operator.plan import (
    ascend_options,
    batches,
    captured_links,
    hccl,
    kv_transfer,
    ports,
    sources,
    weights,
)
from ascend_operator.plan.layout import Member
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService
from ascend_runtime import contract, pins

# The variable that holds the name of the role's first pod, which differs in each epoch.
LEADER_VARIABLE: Final = "AIS_LEADER_HOST"
# Each adapter in a batch takes device memory. vLLM's own default, 1, makes adapters take turns.
_ADAPTERS_IN_A_BATCH = 8
# The launcher polls these, and they would be half of an engine's log.
_PROBED_ROUTES = "/health,/load,/metrics"
_CROSS_ATTENDING = ("whisper", "cohere_asr")
_FUSING_COMPILER = "ascend_compilation_config.enable_npugraph_ex"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)


def _words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, list):
            words += [name, *map(_json, value)]
        elif value is True:
            words.append(name)
        elif value is not None and value is not False:
            words.append(f"{name}={_json(value) if isinstance(value, dict) else value}")
    return words


def _above_one(size: int) -> int | None:
    return size if size > 1 else None


def _parallel_flags(parallelism: Parallelism, member: Member) -> dict[str, Any]:
    own, leader = ports.BY_ROLE[member.role], f"$({LEADER_VARIABLE})"
    flags: dict[str, Any] = {
        "--tensor-parallel-size": parallelism.tensor,
        "--pipeline-parallel-size": _above_one(parallelism.pipeline),
        "--prefill-context-parallel-size": _above_one(parallelism.prefill_context),
        "--decode-context-parallel-size": _above_one(parallelism.decode_context),
        "--enable-expert-parallel": parallelism.expert,
    }
    if parallelism.data > 1:
        # The launcher adds each process's --data-parallel-rank, so every rank has its own port.
        flags["--data-parallel-size"] = parallelism.data
        flags["--data-parallel-address"] = leader
        flags["--data-parallel-rpc-port"] = own.data_parallel
    if member.pods_per_rank > 1:
        flags["--distributed-executor-backend"] = "mp"
        flags["--nnodes"] = member.pods_per_rank * parallelism.data
        flags["--node-rank"] = member.number
        flags["--master-addr"] = leader
        flags["--master-port"] = own.master
        flags["--headless"] = member.follower
    return flags


def needs_synchronous_scheduling(service: ResolvedService, role: str) -> bool:
    """Otherwise a pipeline on runner V1 gives wrong tokens after a chunked prompt."""
    staged = role == "decode" and service.spec.decode.parallelism.pipeline > 1
    return staged and service.profile.runner(service.spec.model_runner) != "V2"


def _captures(service: ResolvedService, role: str) -> bool:
    """An FFN rank has no graph mode: it captures and replays what decode announces."""
    return ROLES[role].serves and service.spec.graph_mode(role) == "FullDecodeOnly"


def _has_breakable_graphs(service: ResolvedService, role: ResolvedRole) -> bool:
    """A role that asks for torch.compile keeps it, unless its layers run on an FFN role."""
    if not (service.profile.behaviour.breakable_graphs and _captures(service, role.name)):
        return False
    mode = role.key("--compilation-config", "mode")
    compiles = mode not in (None, 0, "0", "NONE", "none") or role.is_on(_FUSING_COMPILER)
    return not (compiles and service.holds_experts(role))


def _extended(given: dict[str, Any], flag: str, keys: dict[str, Any]) -> dict[str, Any]:
    """A JSON flag with the user's keys and ours."""
    theirs = given.get(flag)
    return {flag: (theirs if isinstance(theirs, dict) else {}) | keys}


def _merged_flags(service: ResolvedService, member: Member) -> dict[str, Any]:
    """Flags in which the user's values and ours meet."""
    spec, role, given = service.spec, member.role, service.roles[member.role].settings
    flags: dict[str, Any] = {}
    if _captures(service, role):
        graphs: dict[str, Any] = {"cudagraph_mode": "FULL_DECODE_ONLY"}
        if role == "decode" and (sizes := captured_links.chosen_graphs(service)):
            graphs |= {batches.DECODE_SIZES: sizes, batches.PREFILL_SIZES: []}
        flags |= _extended(given, "--compilation-config", graphs)
    if needs_synchronous_scheduling(service, role) and "--async-scheduling" not in given:
        flags["--no-async-scheduling"] = True
    if (draft := sources.draft(spec)) and (speculation := args.speculation(given)):
        revision = weights.revision(service, draft)
        flags |= dict.fromkeys(args.SPECULATION_SHORTHANDS)
        flags["--speculative-config"] = {
            **speculation,
            "model": weights.path(service, draft),
            **({"revision": revision} if revision else {}),
        }
    if options := ascend_options.defaults(service, member):
        flags |= _extended(given, "--additional-config", options)
    quiet = "--disable-access-log-for-endpoints"
    if ROLES[role].serves and quiet in service.profile.flags:
        flags[quiet] = given.get(quiet, _PROBED_ROUTES)
    if adapters := sources.adapters(spec):
        flags["--enable-lora"] = True
        flags["--lora-modules"] = [
            {"name": name, "path": weights.path(service, each)} for name, each in adapters.items()
        ]
        flags["--max-loras"] = given.get("--max-loras", min(len(adapters), _ADAPTERS_IN_A_BATCH))
    if spec.ffn and role == "decode":
        # The FFN's limits follow from these, so they are not left to the engine's defaults.
        flags[batches.TOKENS], flags[batches.SEQUENCES] = batches.limits(service.roles[role])
    elif role == "ffn":
        flags[batches.TOKENS] = batches.ffn_limits(service)[0]
        flags[batches.SEQUENCES] = hccl.ffn_decode_rows(service)
    return flags


def _worker_class(service: ResolvedService, role: str) -> str | None:
    spec = service.spec
    if role == "decode" and spec.ffn:
        return contract.ATTENTION_WORKER
    # The pin gives these models wrong text, which our worker mends.
    drafts_over_states = service.shape.hybrid and service.roles[role].speculation is not None
    is_affected = drafts_over_states or service.shape.model_type in _CROSS_ATTENDING
    needs_mending = is_affected and service.release == pins.VLLM_ASCEND
    is_ours = spec.runtime.sampler == "AscendC" or needs_mending
    return contract.SAMPLER_WORKER if ROLES[role].serves and is_ours else None


def escape(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def engine_command(service: ResolvedService, member: Member) -> list[str]:
    """The engine's command line as it stands in the pod spec, where only our `$(NAME)` expands."""
    spec, role = service.spec, member.role
    model, engine = spec.model, spec.engines()[role]
    serves, source = ROLES[role].serves, sources.model(spec)
    assert source is not None
    merged = _merged_flags(service, member)
    flags = {
        "--host": "0.0.0.0" if serves else None,
        "--served-model-name": (model.served_name or service.name) if serves else None,
        "--revision": weights.revision(service, source),
        "--max-model-len": spec.max_length(role),
        "--dtype": model.dtype,
        "--quantization": model.quantization,
        "--trust-remote-code": model.trust_remote_code,
        "--enforce-eager": not _captures(service, role),
        "--worker-cls": _worker_class(service, role),
        "--kv-transfer-config": kv_transfer.config(service, role),
        # The launcher reads the load to tell a stalled engine from an idle one.
        "--enable-server-load-tracking": serves and spec.timeouts.stall_seconds > 0,
        **merged,
    }
    inherited = [
        word
        for argument in service.roles["decode"].arguments
        if not serves and argument.name in SHARED_WITH_FFN
        for word in argument.words
    ]
    own = [
        word
        for argument in service.roles[role].arguments
        if argument.name not in merged
        for word in argument.words
    ]
    return [
        *(("vllm", "serve") if serves else contract.FFN_COMMAND),
        escape(weights.path(service, source)),
        *_words(_parallel_flags(engine.parallelism, member)),
        *map(escape, [*_words(flags), *inherited, *own]),
    ]


def variables(service: ResolvedService, member: Member) -> dict[str, str]:
    """The variables that are the same in every instance. `render` adds addresses and names."""
    spec, kind = service.spec, ROLES[member.role]
    found: dict[str, object] = {
        contract.CONTRACT: contract.VERSION,
        contract.ROLE: member.role,
        contract.ACCELERATOR: spec.accelerator,
        contract.RELEASE: service.release,
        contract.PROCESSES: len(member.ranks),
        contract.FIRST_RANK: member.ranks.start,
        contract.HTTP_PORT: kind.ports.http,
        contract.HEALTH_PORT: kind.ports.health,
        contract.DRAIN_SECONDS: spec.timeouts.drain_seconds,
        contract.STALL_SECONDS: spec.timeouts.stall_seconds if kind.serves else 0,
        # A container numbers its devices from 0, whichever ones of the node it holds.
        contract.VISIBLE_DEVICES: ",".join(map(str, range(member.devices))),
        "VLLM_ENGINE_READY_TIMEOUT_S": spec.timeouts.startup_seconds,
    }
    if interface := service.pool.interface or (None if service.pool.host_network else "eth0"):
        found |= dict.fromkeys(contract.INTERFACE_VARIABLES, interface)
    if spec.model_runner and len(service.profile.runners) > 1:
        found["VLLM_USE_V2_MODEL_RUNNER"] = int(spec.model_runner == "V2")
    if _has_breakable_graphs(service, service.roles[member.role]):
        found["VLLM_USE_BREAKABLE_CUDAGRAPH"] = 1
    if spec.runtime.sampler == "AscendC" and kind.serves:
        found[contract.SAMPLER] = spec.runtime.sampler
    if spec.ffn and kind.uses_ffn_connector:
        found[contract.ATTENTION_RANKS] = spec.decode.parallelism.devices
        found[contract.FFN_RANKS] = spec.ffn.parallelism.devices
        found[contract.AFD_CONNECTOR] = spec.ffn.connector
        found[contract.AFD_PORT] = ports.AFD
        found[contract.AFD_TIMEOUT] = spec.ffn.timeout_seconds
    # A value in the manifest is merged over this one.
    needed = hccl.mc2_buffer_mib(service, service.roles[member.role])
    if needed and needed > hccl.DEFAULT_BUFFER_MIB:
        found[hccl.BUFFER_VARIABLE] = needed
    if spec.ffn and member.role == "decode":
        found[contract.AFD_METRICS_PORT] = ports.AFD_METRICS
        if spec.decode.dbo.enabled:
            found[contract.DBO_DECODE_THRESHOLD] = spec.decode.dbo.decode_token_threshold
            found[contract.DBO_PREFILL_THRESHOLD] = spec.decode.dbo.prefill_token_threshold
    return {name: str(value) for name, value in found.items()}
