"""What differs between vllm-ascend releases and has no schema that a profile could be made from."""

from dataclasses import dataclass
from typing import Final

from ascend_operator.api.spec import FIRST_KV_CONNECTOR


@dataclass(frozen=True)
class Behaviour:
    """How one release's own checks differ. The defaults are those of 0.30."""

    # The model runner on which prefill context parallelism works.
    prefill_context_runner: str = "V2"
    prefill_context_with_data: bool = True
    # Beside a KV connector it needs the cache interleaved by blocks, as decode context does.
    prefill_context_interleaves: bool = False
    # Beside a KV connector, it interleaves by blocks unless a flag says otherwise.
    interleaves_itself: bool = False
    prefill_context_with_pipeline: bool = False
    # Each pod makes up an engine id. Tensor and pipeline ranks agree on one; context ranks do not.
    prefill_context_keeps_engine_id: bool = False
    prefill_context_with_lora: bool = False
    prefill_context_with_media: bool = False
    # The speculation methods that go with it. None stands for all.
    prefill_context_methods: tuple[str, ...] | None = ("dspark", "eagle3", "mtp")
    decode_context_with_grouped_queries: bool = True
    # FlashComm1 raises on a layout that cannot use it, where other releases turn it off.
    flashcomm_insists: bool = False
    # Capture sizes are rounded up to a multiple of the tensor size, not filtered by it.
    pads_capture_sizes: bool = False
    # enable_sparse_sfa_c8 and enable_sparse_li_c8 are read, not derived from the cache types.
    # A sparse model's --kv-cache-dtype is then replaced by its own data type.
    sparse_cache_by_option: bool = False
    # Multi-token prediction works in a pipeline of a role that generates tokens.
    pipeline_drafts_on_decode: bool = True
    # Splitting the embedding or o_proj over data ranks needs the recompute scheduler.
    split_recomputes: bool = False
    # Splitting a projection over data ranks needs PreemptOffloadConnector.
    projection_split_offloads: bool = True
    # The least fine-grained tensor size that turns the feature on.
    least_fine_grained_size: int = 1
    fine_grained_with_pipeline: bool = True
    speculation_only_on_v1: tuple[str, ...] = (
        *("custom_class", "draft_model", "medusa", "mlp_speculator"),
        *("ngram", "ngram_gpu", "suffix"),
    )
    largest_fused_mc2: int = 2
    w4a8_in_groups: bool = False
    # Otherwise the fp8 method runs only DeepSeek-V4's checkpoints.
    general_fp8: bool = True
    # In a hybrid model, a block that is larger than a recurrent state overwrites such states.
    large_blocks_overwrite_states: bool = False
    # A pod that only lends its devices to a rank imports the reasoning parser's plugin too.
    headless_imports_parser: bool = True
    # The values of --attention-backend that it keeps, each with the model type that uses it.
    attention_backends: tuple[tuple[str, str], ...] = ()
    # It captures graphs without torch.compile, whose path it deprecates.
    breakable_graphs: bool = False
    # Its own D2H connector ends the decode engine, so the plugin's subclass stands in.
    d2h_needs_plugin: bool = False
    # What a new service gets for kvTransfer.mode D2D.
    kv_connector: str = FIRST_KV_CONNECTOR


BEHAVIOURS: Final = {
    "0.23.0.post1": Behaviour(
        prefill_context_runner="V1",
        prefill_context_with_data=False,
        prefill_context_interleaves=True,
        prefill_context_with_lora=True,
        prefill_context_with_media=True,
        prefill_context_methods=None,
        flashcomm_insists=True,
        sparse_cache_by_option=True,
        pipeline_drafts_on_decode=False,
        split_recomputes=True,
        projection_split_offloads=False,
        w4a8_in_groups=True,
        general_fp8=False,
        large_blocks_overwrite_states=True,
        headless_imports_parser=False,
    ),
    "0.30.0rc2": Behaviour(),
    "0.35.0rc1": Behaviour(
        interleaves_itself=True,
        prefill_context_with_pipeline=True,
        prefill_context_keeps_engine_id=True,
        prefill_context_with_media=True,
        prefill_context_methods=("dflash", "dspark", "eagle3", "mtp"),
        decode_context_with_grouped_queries=False,
        pads_capture_sizes=True,
        least_fine_grained_size=2,
        fine_grained_with_pipeline=False,
        speculation_only_on_v1=("medusa", "mlp_speculator"),
        largest_fused_mc2=3,
        attention_backends=(("FLASHMLA_MEGA_ATTN_DSV41", "deepseek_v41"),),
        breakable_graphs=True,
        d2h_needs_plugin=True,
        kv_connector="MooncakeConnectorV2",
    ),
}

_OPTION = "--additional-config."
# The names that one setting has had: variables, flags and dotted keys, with a value where the
# name alone does not say it. A release that lacks one is told the first that it has.
SYNONYMS: Final = (
    ("VLLM_PREFIX_CACHE_RETENTION_INTERVAL", "--prefix-cache-retention-interval"),
    ("VLLM_ASCEND_BALANCE_SCHEDULING", f"{_OPTION}enable_balance_scheduling"),
    ("VLLM_ASCEND_ENABLE_FUSED_MC2", f"{_OPTION}enable_fused_mc2"),
    ("VLLM_ASCEND_ENABLE_MLAPO", f"{_OPTION}enable_mlapo"),
    ("VLLM_ASCEND_ENABLE_NZ", f"{_OPTION}weight_nz_mode"),
    (
        "VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK",
        f"{_OPTION}enable_transpose_kv_cache_by_block",
    ),
    ("--enable-mamba-fine-grained-prefix-cache", "--enable-mamba-shared-prefix-checkpoint"),
    ("--log-config-file", "--logging-config.pylogging_config_file"),
    ("MSMONITOR_USE_DAEMON", f"{_OPTION}msmonitor_use_daemon"),
    (
        *(f"{_OPTION}eplb_config.dynamic_eplb", "--enable-eplb"),
        *("DYNAMIC_EPLB", "EXPERT_MAP_RECORD"),
    ),
    (f"{_OPTION}eplb_config.num_redundant_experts", "--eplb-config.num_redundant_experts"),
    (f"{_OPTION}eplb_config.expert_heat_collection_interval", "--eplb-config.window_size"),
    (f"{_OPTION}eplb_config.algorithm_execution_interval", "--eplb-config.step_interval"),
    (f"{_OPTION}eplb_config.expert_map_path", f"{_OPTION}eplb_config.expert_placement_path"),
    (
        f"{_OPTION}eplb_config.eplb_heat_collection_stage",
        f"{_OPTION}eplb_config.load_collection_phase",
    ),
    (f"{_OPTION}enable_mc2_hierarchy_comm", f"{_OPTION}mc2_comm_alg=hierarchy"),
    (f"{_OPTION}enable_dsa_cp", "parallelism.prefillContext"),
    ("--kv-cache-dtype=int8", f"{_OPTION}enable_sparse_sfa_c8"),
    ("--attention-config.indexer_kv_dtype=int8", f"{_OPTION}enable_sparse_li_c8"),
)
