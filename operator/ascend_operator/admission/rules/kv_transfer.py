"""Prefill and decode"""

from ascend_operator.admission.findings import Findings, Rule, correction, one_of, quote
from ascend_operator.admission.rules.engine_limits import sets_block_size
from ascend_operator.api.spec import KvTransfer
from ascend_operator.engines.connectors import KV_CONNECTORS, kv_connector
from ascend_operator.engines.profile import DEFAULT_BLOCK_SIZE, KV_FLAGS, REQUEST_FLAGS
from ascend_operator.facts import chips
from ascend_operator.plan import layout, memory
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

NEEDS_PREFILL = Rule("kv-needs-prefill", "`kvTransfer` goes with a prefill role.")
CHIP = Rule("kv-chip", "A prefill role is on a chip that has KV connectors: all but 310P.")
CONNECTOR = Rule("kv-connector", "The connector is one of the release's that pull.", waivable=True)
LAYERWISE = Rule("kv-layerwise", "The connector is not the layerwise one, which pushes.")
OWNED = Rule("kv-owned", "`connector` and `extraConfig` contradict no mode, size or port.")
TENSOR = Rule(
    "prefill-tensor",
    "Prefill's `tensor` is a multiple of decode's. With an MLA model and "
    "`MooncakeConnectorV2`, it may also divide it.",
    about_layout=True,
)
DECODE_LAYOUT = Rule(
    "kv-decode-layout",
    "Behind a prefill role, decode has no `pipeline` or `prefillContext`.",
    about_layout=True,
)
CONNECTOR_LAYOUT = Rule(
    "kv-connector-layout",
    "With D2H a decode rank fits one pod. The hybrid connector has no `decodeContext`, and for a "
    "model with recurrent layers the same `tensor` on both roles. Only `MooncakeConnectorV2` pulls "
    "from `prefillContext` in a pipeline.",
    about_layout=True,
)
STATE_PIPELINE = Rule(
    "kv-state-pipeline",
    "The hybrid connector pulls recurrent states and compressed caches from no pipeline.",
    waivable=True,
    about_layout=True,
)
CONTEXT_PODS = Rule(
    "kv-context-pods",
    "With `MooncakeConnectorV2` on 0.35, a prefill stage that has `prefillContext` fits one pod.",
    waivable=True,
    about_layout=True,
)
INTERLEAVE = Rule(
    "kv-interleave",
    "With `decodeContext` and a prefill role, the cache is interleaved by whole blocks.",
    waivable=True,
)
ALIKE = Rule(
    "kv-roles-differ", "Both roles tokenise a prompt and lay out its cache alike.", waivable=True
)
REQUESTS = Rule(
    "request-flags-differ",
    "Both roles have the same parsers, LoRA flags and media settings, since both get each request.",
    waivable=True,
)

_REQUEST_DEFAULTS = {
    "--chat-template-content-format": "auto",
    "--lora-dtype": "auto",
    "--max-lora-rank": 16,
}


def _connector(service: ResolvedService) -> Findings:
    spec, profile = service.spec, service.profile
    transfer, field = spec.kv_transfer or KvTransfer(), "spec.kvTransfer.connector"
    connector = str(spec.kv_connector)
    if "layerwise" in connector.lower():
        message = f"{quote(connector)} pushes KV by a protocol that the router does not speak."
        yield LAYERWISE.at(field, message, "Remove it. The default connector takes the same flags.")
    elif connector not in (usable := [c for c in KV_CONNECTORS if c in profile.kv_connectors]):
        message = f"vllm-ascend {profile.release} has no pull connector {quote(connector)}."
        fix = f"Use {one_of(usable)}."
        if transfer.connector is None:
            field, fix = "spec.kvTransfer.mode", "Use mode D2D, or an image of a later release."
        elif connector not in KV_CONNECTORS:
            fix = correction(connector, usable, fix)
        yield CONNECTOR.at(field, message, fix)
    elif transfer.mode == "D2H" and not kv_connector(connector).through_host:
        yield OWNED.at(field, f"{connector} does not pull through host memory.", "Use mode D2D.")
    extra = transfer.extra_config
    derived: list[str] = [
        key for key in ("d2rh_zmq_port", "d2rh_scheduler_ready_port", "kv_port") if key in extra
    ]
    for side in (side for side in ("prefill", "decode") if side in extra):
        sizes = ("dp_size", "tp_size", "pp_size")
        given = extra[side]
        derived += (
            [f"{side}.{k}" for k in sizes if k in given] if isinstance(given, dict) else [side]
        )
    for key in derived:
        message = "The operator derives it from parallelism."
        yield OWNED.at(f"spec.kvTransfer.extraConfig.{key}", message, "Remove it.")


def _differing(
    rule: Rule, roles: tuple[ResolvedRole, ...], flag: str, default: object, result: str
) -> Findings:
    ours, theirs = (role.settings.get(flag) or default for role in roles)
    if ours == theirs:
        return
    given, other = roles[::-1] if flag in roles[1].settings else roles
    difference = f"is given only to {given.name}"
    if flag in other.settings:
        difference = f"is {quote(ours)} on prefill and {quote(theirs)} on decode"
    fix = f"Give it in spec.{other.name}.args just as it is here."
    yield rule.at(given.field(flag), f"{flag} {difference}, so {result}.", fix)


def _cache_types(service: ResolvedService, role: ResolvedRole) -> dict[str, object]:
    """The type of each cache beside keys and values, by the setting that chooses it."""
    shape, found = role.shape, dict[str, object]()
    if shape.index_size or not service.facts:
        index = role.key("--attention-config", "indexer_kv_dtype") or "auto"
        is_default = index == "bf16" and not shape.compressed_layers
        found["--attention-config.indexer_kv_dtype"] = "auto" if is_default else index
    if role.profile.behaviour.sparse_cache_by_option:
        for option in ("enable_sparse_sfa_c8", "enable_sparse_li_c8"):
            found[f"--additional-config.{option}"] = role.is_on(option)
    flags = ("--mamba-cache-dtype", "--mamba-ssm-cache-dtype")
    for flag, kind in zip(flags, memory.state_dtypes(service, role), strict=True):
        # Until the model is known, so is the default of these.
        if shape.hybrid or (not service.facts and role.settings.get(flag, "auto") != "auto"):
            found[flag] = kind
    return found


def _cache_types_alike(service: ResolvedService) -> Findings:
    prefill, decode = service.roles["prefill"], service.roles["decode"]
    ours, theirs = _cache_types(service, prefill), _cache_types(service, decode)
    for setting, kind in ours.items():
        if kind != theirs.get(setting, kind):
            flag = setting.partition(".")[0]
            message = (
                f"{setting} comes to {quote(kind)} on prefill and {quote(theirs[setting])} on "
                "decode, so decode would misread the cache."
            )
            field = (decode if flag in decode.settings else prefill).field(flag)
            yield ALIKE.at(field, message, "Give both roles the same value.")


def _alike(service: ResolvedService) -> Findings:
    roles = prefill, decode = service.roles["prefill"], service.roles["decode"]
    for flag, known in KV_FLAGS.items():
        if known.must_match:
            yield from _differing(
                ALIKE, roles, flag, known.default, "decode would misread the cache"
            )
    yield from _cache_types_alike(service)
    for flag in REQUEST_FLAGS:
        if not (flag == "--enable-lora" and service.spec.model.adapters):
            result = "one role would refuse or misread requests that the other takes"
            yield from _differing(REQUESTS, roles, flag, _REQUEST_DEFAULTS.get(flag), result)
    small, large = sorted(r.count("--block-size") or DEFAULT_BLOCK_SIZE for r in (prefill, decode))
    if large % small:
        field = (decode if "--block-size" in decode.settings else prefill).field("--block-size")
        message = f"Blocks of {small} and {large} tokens cannot be mapped onto each other."
        yield ALIKE.at(field, message, "Give both roles the same block size.")


def check(service: ResolvedService) -> Findings:
    """Check the connector, and what both roles must have alike."""
    spec = service.spec
    if spec.prefill is None:
        if spec.kv_transfer:
            message = "KV moves from a prefill role, and there is none."
            yield NEEDS_PREFILL.at("spec.kvTransfer", message, "Add spec.prefill, or remove this.")
        return
    if not chips.can(spec.accelerator).kv_transfer:
        message = f"{spec.accelerator} has no KV connector."
        yield CHIP.at("spec.prefill", message, "Remove it, so that decode serves both phases.")
    yield from _connector(service)
    yield from _alike(service)


def _or_second_version(service: ResolvedService) -> str:
    connector = "MooncakeConnectorV2"
    has_it = connector in service.profile.kv_connectors
    return f"Or set spec.kvTransfer.connector to {connector}." if has_it else ""


def _context_pods(service: ResolvedService, role: ResolvedRole) -> Findings:
    spec, sizes = service.spec, role.layout
    if not (
        sizes.prefill_context > 1
        and service.profile.behaviour.prefill_context_keeps_engine_id
        and kv_connector(spec.kv_connector).checks_engine_ids
    ):
        return
    stage = sizes.tensor * sizes.prefill_context
    if stage > (pod := layout.members(spec, role.name, service.pool)[0].devices):
        message = (
            f"tensor x prefillContext takes {stage} devices, and a pod has {pod}. Context ranks in "
            f"different pods have different engine ids, which {spec.kv_connector} refuses."
        )
        yield CONTEXT_PODS.at(f"{role.layout_field}.prefillContext", message, "")


def check_layout(service: ResolvedService, role: ResolvedRole) -> Findings:
    """Check that the connector can send from, or pull into, this layout."""
    spec, sizes, field = service.spec, role.layout, role.layout_field
    if spec.prefill is None or not role.kind.kv_role:
        return
    if role.name == "decode":
        for name, size in (("pipeline", sizes.pipeline), ("prefillContext", sizes.prefill_context)):
            if size > 1:
                message = f"No KV connector can feed a decode role with {name} {size}."
                yield DECODE_LAYOUT.at(f"{field}.{name}", message, "")
        pool = service.pool
        if kv_connector(spec.kv_connector).through_host and sizes.tensor > pool.devices_per_node:
            message = (
                f"D2H reaches a rank's workers in one pod only, and tensor {sizes.tensor} exceeds "
                f"a node's {pool.devices_per_node} devices."
            )
            yield CONNECTOR_LAYOUT.at(f"{field}.tensor", message, "Mode D2D has no such limit.")
    else:
        yield from _context_pods(service, role)
    has_states = role.shape.hybrid or role.shape.compressed_layers
    whole = kv_connector(spec.kv_connector).copies_states_whole
    if role.name == "prefill" and sizes.pipeline > 1 and has_states and whole:
        message = f"{spec.kv_connector} would pair this model's caches wrongly across stages."
        yield STATE_PIPELINE.at(f"{field}.pipeline", message, "")
    staged_context = role.name == "prefill" and sizes.pipeline > 1 and sizes.prefill_context > 1
    if staged_context and not kv_connector(spec.kv_connector).staged_prefill_context:
        message = f"{spec.kv_connector} cannot pull from prefillContext in a pipeline."
        yield CONNECTOR_LAYOUT.at(field, message, _or_second_version(service))
    if sizes.decode_context > 1 and not kv_connector(spec.kv_connector).decode_context:
        yield CONNECTOR_LAYOUT.at(
            f"{field}.decodeContext", f"{spec.kv_connector} cannot fill it.", ""
        )
    else:
        yield from _interleave(role)


def _interleave(role: ResolvedRole) -> Findings:
    sizes, behaviour, flag = role.layout, role.profile.behaviour, "--cp-kv-cache-interleave-size"
    by_blocks = sizes.prefill_context > 1 and behaviour.prefill_context_interleaves
    if sizes.decode_context == 1 and not by_blocks:
        return
    is_given = flag in role.settings or "--dcp-kv-cache-interleave-size" in role.settings
    if behaviour.interleaves_itself and not is_given:
        return
    keeps_small_blocks = "--block-size" not in role.settings and not sets_block_size(role)
    block = role.count("--block-size") or DEFAULT_BLOCK_SIZE
    if role.count(flag) != block:
        message = f"With context parallelism, KV moves only in whole blocks of {block} tokens."
        yield INTERLEAVE.at(role.field(flag), message, f"Give {flag}={block}.")
    elif keeps_small_blocks and not behaviour.interleaves_itself:
        message = f"Without prefix caching and chunked prefill, blocks are smaller than {block}."
        yield INTERLEAVE.at(role.field(flag), message, f"Give --block-size={block} too.")


def check_layouts(service: ResolvedService) -> Findings:
    """Check that the connector can map prefill's ranks onto decode's."""
    spec, field = service.spec, "spec.prefill.parallelism.tensor"
    if spec.prefill is None:
        return
    prefill, decode = spec.prefill.parallelism.tensor, spec.decode.parallelism.tensor
    connector = kv_connector(spec.kv_connector)
    # For any other model the engine itself insists on a multiple, whatever the connector.
    may_be_narrower = decode % prefill == 0 and (
        service.shape.latent_attention or not service.facts
    )
    if prefill % decode and not (may_be_narrower and connector.narrower_prefill):
        message = f"Prefill's tensor size, {prefill}, is no multiple of decode's, {decode}."
        yield TENSOR.at(field, message, _or_second_version(service) if may_be_narrower else "")
    elif prefill != decode and connector.copies_states_whole and service.shape.hybrid:
        message = (
            f"{spec.kv_connector} moves recurrent states only between equal tensor sizes, and "
            f"these are {prefill} and {decode}."
        )
        yield CONNECTOR_LAYOUT.at(field, message, "The default connector has no such limit.")
