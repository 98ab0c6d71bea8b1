"""The flags that the operator derives, and the field that says the same in a manifest."""

from ascend_operator.admission.findings import quote
from ascend_operator.engines import args
from ascend_operator.engines.args import Argument
from ascend_operator.engines.connectors import KV_CONNECTORS
from ascend_operator.plan.resolved import ResolvedRole

# In these, {role} is the flag's own role and {leader} the one whose settings an FFN role follows.
_FIELDS = {
    "--data-parallel-size": "{role}.parallelism.data",
    "--tensor-parallel-size": "{role}.parallelism.tensor",
    "--pipeline-parallel-size": "{role}.parallelism.pipeline",
    "--enable-expert-parallel": "{role}.parallelism.expert",
    "--prefill-context-parallel-size": "{role}.parallelism.prefillContext",
    "--decode-context-parallel-size": "{role}.parallelism.decodeContext",
    "--served-model-name": "spec.model.servedName",
    "--max-model-len": "{leader}.maxLength",
    "--dtype": "spec.model.dtype",
    "--quantization": "spec.model.quantization",
    "--trust-remote-code": "spec.model.trustRemoteCode",
    "--enforce-eager": "{leader}.graphMode",
    "--enable-dbo": "spec.decode.dbo.enabled",
    "--dbo-decode-token-threshold": "spec.decode.dbo.decodeTokenThreshold",
    "--dbo-prefill-token-threshold": "spec.decode.dbo.prefillTokenThreshold",
}
_LAYOUT = "Remove it. Ranks and addresses follow from {role}.parallelism."
_REMOVED = {
    flag: fix
    for flags, fix in (
        (
            "--nnodes --node-rank --master-addr --master-port --headless --device-ids "
            "--distributed-executor-backend --enable-elastic-ep --enable-fault-tolerance "
            "--headless-client-handshake-address",
            _LAYOUT,
        ),
        (
            "--host --port --uds --grpc --grpc-port --root-path --api-server-count --ssl-keyfile "
            "--ssl-certfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers --enable-ssl-refresh",
            "Remove it. Clients reach the engines through the router: see spec.router.",
        ),
        (
            "--model --revision --hf-config-path",
            "Remove it. Name the model, with any @revision, in spec.model.uri.",
        ),
        ("--kv-transfer-config", "Remove it. Sizes and ports are derived: see spec.kvTransfer."),
        ("--ubatch-size --dbo-schedule", "Remove it. spec.decode.dbo makes two micro-batches."),
        ("--worker-cls", "Remove it. It follows from spec.ffn and spec.runtime.sampler."),
        ("--enable-server-load-tracking", "Remove it. spec.timeouts.stallSeconds turns it on."),
        ("--config", "Write the file's flags in args, where they can be checked."),
    )
    for flag in flags.split()
}


def is_owned(name: str) -> bool:
    """Whether the operator decides this flag, given by its long name."""
    return name in _FIELDS or name in _REMOVED or name.startswith("--data-parallel-")


def leader_of(role: ResolvedRole) -> str:
    """The field of the role whose graphMode and maxLength hold here: FFN ranks follow decode."""
    return f"spec.{role.kind.leader}"


def _written(argument: Argument) -> str | None:
    """The flag's value as the field takes it."""
    value = args.value_of(argument)
    if argument.name == "--enforce-eager":
        return "Eager" if value else "FullDecodeOnly"
    if isinstance(value, bool | int):
        return str(value).lower()
    text = next(iter(argument.values), "")
    return quote(text).strip("'") if text not in ("", "auto") else None


def fix(role: ResolvedRole, argument: Argument) -> str:
    """What to write in place of an owned flag."""
    places = {"role": f"spec.{role.name}", "leader": leader_of(role)}
    if field := _FIELDS.get(argument.name):
        value = _written(argument)
        return f"Remove it, and set {field.format(**places)} to {value}." if value else "Remove it."
    config = args.settings(argument.words, role.profile).get("--kv-transfer-config")
    connector = str(config.get("kv_connector")) if isinstance(config, dict) else None
    if connector in KV_CONNECTORS:
        return f"Remove it, and set spec.kvTransfer.connector to {connector}. The rest is derived."
    return _REMOVED.get(argument.name, _LAYOUT).format(**places)
