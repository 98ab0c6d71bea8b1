"""The FFN role and dual-batch overlap

A pod refuses the same set-ups again before it loads any weight.
"""

from ascend_operator.admission.findings import Findings, Rule, one_of
from ascend_operator.admission.rules import pooling
from ascend_operator.engines import args, images
from ascend_operator.engines.connectors import FFN_CONNECTORS
from ascend_operator.engines.profile import SHARED_WITH_FFN
from ascend_operator.facts import chips
from ascend_operator.plan import batches, captured_links
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService
from ascend_runtime import ffn_families

DBO_NEEDS_FFN = Rule("dbo-needs-ffn", "DBO goes with an FFN role.")
DBO_IDLE = Rule("dbo-never-splits", "Some batch can reach a DBO threshold.", "warning")
CHIP = Rule(
    "ffn-chip", "The chip can have an FFN role (all but 310P), and its connector (CAMP2P: A3)."
)
GRAPH = Rule(
    "ffn-graph",
    "With an FFN role decode is eager, since no NPU has replayed its graphs.",
    "warning",
)
LINKS = Rule(
    "ffn-captured-links",
    f"Over RoCE, graphs take at most {captured_links.MOST_SHOWN:,} links on an FFN rank, and the "
    "image is newer than 0.1.0.",
    waivable=True,
)
FEWER_GRAPHS = Rule(
    "ffn-fewer-graphs",
    "Over RoCE, vLLM's usual graph sizes fit in those links, so that the operator keeps them.",
    "warning",
)
NETWORK = Rule(
    "ffn-pod-network",
    "An FFN role's pool has `hostNetwork`, so that HCCL knows which pods share a node.",
    "warning",
)
FEATURE = Rule(
    "ffn-feature",
    "With an FFN role there is no LoRA, pooling, EPLB, sparse KV offload, fine-grained tensor "
    "parallelism, sequence parallelism, ReplaySSM or GDN prefill checkpoints, and no speculation "
    "but MTP on decode.",
)
MODEL = Rule(
    "ffn-model",
    f"The model generates, and is one of {', '.join(sorted(ffn_families.BY_ARCHITECTURE))}.",
)
ARGS = Rule("ffn-args", "`ffn.args` has no server flag, and none that is derived from decode's.")
LAYOUT = Rule(
    "ffn-layout",
    "The FFN role has only `data` and `expert`; its decode role has no pipeline or context sizes.",
    about_layout=True,
)
RANKS = Rule(
    "ffn-ranks",
    "Attention ranks, decode's `data` x `tensor`, are a multiple of FFN ranks.",
    about_layout=True,
)

_SPECULATING = ("--speculative-config", *args.SPECULATION_SHORTHANDS)
_DERIVED = ("--max-num-batched-tokens", "--max-num-seqs", *SHARED_WITH_FFN)
_ONE_ROLE = "Remove spec.ffn and spec.decode.dbo."


def _features(role: ResolvedRole) -> Findings:
    given, additional, attention = role.settings, "--additional-config", "--attention-config"
    drafts = role.name == "decode" and role.speculation is not None
    by_mtp = drafts and args.speculation_method(role.speculation or {}) == "mtp"
    for feature, flags, present in (
        ("LoRA", ("--enable-lora",), given.get("--enable-lora")),
        ("speculation other than MTP", _SPECULATING, drafts and not by_mtp),
        ("pooling", pooling.FLAGS, pooling.asked_for(role)),
        ("expert load balancing", ("--enable-eplb",), given.get("--enable-eplb")),
        ("expert load balancing", (additional,), role.option("eplb_config")),
        ("fine-grained tensor parallelism", (additional,), role.option("finegrained_tp_config")),
        ("sparse KV offload", (additional,), role.is_on("sparse_kv_offload_config.enabled")),
        ("sparse KV offload", (attention,), role.key(attention, "hisparse_config")),
        ("xlite graphs", (additional,), role.is_on("xlite_graph_config.enabled")),
        ("ReplaySSM", ("--use-replayssm",), given.get("--use-replayssm")),
        ("GDN prefill checkpoints", (additional,), role.is_on("gdn_internal_prefill_checkpoints")),
    ):
        if present:
            message = f"An FFN role, and so DBO, does not work with {feature}."
            yield FEATURE.at(role.field(*flags), message, "Remove it, or spec.ffn and DBO.")


def _model(service: ResolvedService) -> Findings:
    architecture = service.shape.architecture
    family = ffn_families.BY_ARCHITECTURE.get(architecture or "")
    if pooling.is_default(service, service.roles["decode"]):
        yield MODEL.at("spec.ffn", "An FFN role does not work with a pooling model.", _ONE_ROLE)
    elif service.facts and family is None:
        message = (
            f"An FFN role does not work with {architecture or 'this model'}, "
            "whose layers it cannot split."
        )
        yield MODEL.at("spec.ffn", message, _ONE_ROLE)
    elif family and service.shape.multimodal and not family.towers:
        message = f"An FFN role does not work with a multimodal {architecture}."
        yield MODEL.at("spec.ffn", message, _ONE_ROLE)
    elif family and not family.in_first_release and service.release == images.FIRST_RELEASE:
        message = f"The image for {service.release} cannot split {architecture}."
        yield MODEL.at("spec.ffn", message, "Use a newer image, or remove spec.ffn and DBO.")


def _arguments(ffn: ResolvedRole) -> Findings:
    for name in dict.fromkeys(found.name for found in ffn.arguments if found.known):
        if name in _DERIVED:
            message = f"The FFN role's {name} follows from decode's."
            yield ARGS.at(ffn.field(name), message, "Set it in spec.decode.args.")
        elif name in _SPECULATING:
            message = "The attention ranks draft tokens, and an FFN rank does not."
            yield ARGS.at(ffn.field(name), message, "Move it to spec.decode.args.")
        elif ffn.profile.flags[name].get("server"):
            message = f"{name} is a flag of the API server, and an FFN rank has none."
            yield ARGS.at(ffn.field(name), message, "Move it to spec.decode.args.")


def _captured_links(service: ResolvedService) -> Findings:
    decode = service.roles["decode"]
    if not captured_links.can_be_made(service):
        message = f"The image for {service.release} cannot capture graphs over RoCE."
        yield LINKS.at("spec.decode.graphMode", message, "Set it to Eager, or use a newer image.")
        return
    links = captured_links.count(service, batches.decode_graphs(decode))
    message = (
        f"Over RoCE these graphs would take {links:,} HCCL links on an FFN rank, and no device is "
        f"known to hold more than {captured_links.MOST_SHOWN:,}."
    )
    one_node = f"give the pool hostNetwork and the topologyKey {captured_links.NODE_LABEL}"
    if chosen := captured_links.chosen_graphs(service):
        message += f" Steps are therefore padded to {one_of(chosen)} requests."
        fix = f"To pad less, lower --max-num-seqs, or {one_node}."
        yield FEWER_GRAPHS.at("spec.decode.graphMode", message, fix)
    elif links > captured_links.MOST_SHOWN:
        fitting = captured_links.fitting_graphs(service)
        fewer = f"Capture only {one_of(fitting)} requests" if fitting else "Set it to Eager"
        yield LINKS.at("spec.decode.graphMode", message, f"{fewer}, or {one_node}.")


def check(service: ResolvedService) -> Findings:
    """Check that the chip, the model and the features allow an FFN role."""
    spec, dbo = service.spec, service.spec.decode.dbo
    if spec.ffn is None:
        if dbo.enabled:
            message = "DBO overlaps attention with an FFN role, and there is none."
            yield DBO_NEEDS_FFN.at("spec.decode.dbo", message, "Add spec.ffn, or turn DBO off.")
        return
    can, windows = chips.can(spec.accelerator), FFN_CONNECTORS[spec.ffn.connector].shares_windows
    if not can.ffn_role:
        message = f"{spec.accelerator} has a worker of its own, which cannot be split."
        yield CHIP.at("spec.ffn", message, _ONE_ROLE)
    elif windows and not can.shared_windows:
        having = one_of(chips.those_with(lambda other: other.shared_windows))
        message = f"{spec.ffn.connector} runs only on {having}, not on {spec.accelerator}."
        others = [name for name, row in FFN_CONNECTORS.items() if not row.shares_windows]
        yield CHIP.at("spec.ffn.connector", message, f"Use {one_of(others)}.")
    if not service.pool.host_network:
        path = "must be in one configured superpod" if windows else "need working RoCE ports"
        message = f"On the pod network HCCL takes each pod for a server, so the devices {path}."
        fix = f"If not, set pools.{service.pool.name}.hostNetwork to true in the Helm values."
        yield NETWORK.at("spec.ffn", message, fix)
    if spec.model.adapters:
        message = "An FFN role, and so DBO, does not work with LoRA."
        yield FEATURE.at("spec.model.adapters", message, "Remove them, or spec.ffn and DBO.")
    if spec.graph_mode("decode") != "Eager":
        message = "Graphs beside an FFN role have run on the emulator, and never on an NPU."
        fix = "Run aisctl qualify first, or set it to Eager."
        yield GRAPH.at("spec.decode.graphMode", message, fix)
    if captured_links.are_made(service):
        yield from _captured_links(service)
    yield from _features(service.roles["decode"])
    yield from _features(service.roles["ffn"])
    yield from _model(service)
    yield from _arguments(service.roles["ffn"])
    tokens, sequences = batches.limits(service.roles["decode"])
    if (
        dbo.enabled
        and dbo.decode_token_threshold > sequences
        and dbo.prefill_token_threshold > tokens
    ):
        message = f"No batch of up to {sequences} sequences and {tokens} tokens would be split."
        yield DBO_IDLE.at("spec.decode.dbo", message, "Lower the thresholds.")


def check_layout(service: ResolvedService, role: ResolvedRole) -> Findings:
    """Check the kinds of parallelism that attention and FFN ranks can have."""
    if not service.spec.uses_ffn_connector(role.name):
        return
    sizes = role.layout
    for name, size in (
        ("tensor", sizes.tensor if role.name == "ffn" else 1),
        ("pipeline", sizes.pipeline),
        ("prefillContext", sizes.prefill_context),
        ("decodeContext", sizes.decode_context),
    ):
        if size > 1:
            message = f"It is {size}, and must be 1 where attention and FFN run apart."
            yield LAYOUT.at(f"{role.layout_field}.{name}", message, "")
    # vllm-ascend has it for experts, and of the dense models only for Qwen3.5.
    has_it = sizes.expert or role.shape.text_model_type == "qwen3_5_text"
    if role.asks_for_sequence_parallelism and has_it and sizes.tensor > 1:
        message = "An FFN role does not work with sequence parallelism."
        yield FEATURE.at(role.field("--additional-config"), message, "Turn FlashComm1 off.")


def check_layouts(service: ResolvedService) -> Findings:
    """Check that every FFN rank gets equally many attention ranks."""
    if ffn := service.spec.ffn:
        decode, ranks = service.spec.decode.parallelism, ffn.parallelism.data
        if (attention := decode.data * decode.tensor) % ranks:
            message = (
                f"{attention} attention ranks cannot be shared equally among {ranks} FFN ranks."
            )
            yield RANKS.at("spec.ffn.parallelism.data", message, "")
