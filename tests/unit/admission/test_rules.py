"""Each rule on a spec that breaks it, and specs near the line that pass."""

import json

import pytest

from ascend_operator.admission import catalogue, topics
from ascend_operator.admission.review import review
from ascend_operator.api.site import Site
from ascend_operator.facts.model import ModelSlim
from tests.unit.admission.builders import judge, rules, spec
from tests.unit.plan import rendering

DENSE, MOE, LITE = "Qwen3-8B", "Qwen3-30B-A3B", "DeepSeek-V2-Lite"
HYBRID, VISION, BIG = "Qwen3.5-35B-A3B", "Qwen2.5-VL-7B-Instruct", "DeepSeek-R1-W8A8"
WIDE = "parallelism: {data: 4, tensor: 8, expert: true}"
ON_16 = "parallelism: {data: 16, expert: true}"
SMALL_BUFFER = "env: [{name: HCCL_BUFFSIZE, value: '200'}]"
GRAPHS, MANY_GRAPHS = "graphMode: FullDecodeOnly", "--max-cudagraph-capture-size=256"
IMAGE = "example.org/ascend/vllm-ascend"


def args(*words, more=""):
    return f"decode: {{args: {json.dumps(words)}, {more}}}"


def option(more="", **options):
    return args(f"--additional-config={json.dumps(options)}", more=more)


def drafting(method, tokens=1, **more):
    config = json.dumps({"method": method, "num_speculative_tokens": tokens, **more})
    return f"args: {json.dumps(['-sc', config])}"


def env(name, value, role="decode"):
    return f"{role}: {{env: [{{name: {name}, value: '{value}'}}]}}"


def pod(fields, role="decode"):
    return f"{role}: {{podTemplate: {{spec: {{{fields}}}}}}}"


def container(fields):
    return pod(f"containers: [{{name: engine, {fields}}}]")


def of_router(fields):
    return pod(f"containers: [{{name: router, {fields}}}]", "router")


def sizes(fields, role="decode"):
    return f"{role}: {{parallelism: {{{fields}}}}}"


def adapters(*uris, names="ab", more=""):
    listed = [{"name": name, "uri": uri} for name, uri in zip(names, uris, strict=False)]
    return f"model: {{adapters: {json.dumps(listed)}, {more}}}"


def on(release):
    return f"runtime: {{image: '{IMAGE}:v{release}'}}, "


ON_0_30 = on("0.30.0rc2")


def both(*words):
    return f"prefill: {{args: {json.dumps(words)}}}, " + args(*words)


def context_prefill(*words):
    return f"prefill: {{parallelism: {{tensor: 2, decodeContext: 2}}, args: {json.dumps(words)}}}"


INTERLEAVE = "--cp-kv-cache-interleave-size"
SMALL_BLOCKS = (f"{INTERLEAVE}=128", "--no-enable-prefix-caching", "--no-enable-chunked-prefill")
LORA = adapters("pvc://models/a")
PARTITION = "VLLM_PP_LAYER_PARTITION"
STAGED = f"prefill: {{parallelism: {{pipeline: 2}}, env: [{{name: {PARTITION}, value: '20,16'}}]}}"
PRIVILEGED = (
    "podTemplate: {spec: {containers: [{name: engine, securityContext: {privileged: true}}]}}"
)
CACHE = "cache: {claimName: cache}"
POOLED = "kvPool: {memoryGiPerDevice: 1}"
EXPERT_FFN = "accelerator: A3, ffn: {parallelism: {data: 2, expert: true}"

# The rule, the start of its field after "spec.", the change, and what `judge` else takes.
BROKEN = [
    ("router-open", "router.service.type", "router: {service: {type: NodePort}}"),
    ("router-open", "router.podTemplate.spec.hostNetwork", pod("hostNetwork: true", "router")),
    (
        "router-open",
        "router.podTemplate",
        of_router("ports: [{containerPort: 8000, hostPort: 80}]"),
    ),
    ("router-open", "router", "router: {allowAnonymous: true, apiKeySecret: {name: a, key: b}}"),
    ("router-open", "router.parentRefs", "router: {parentRefs: [{name: public}]}"),
    ("router-version", "router.podTemplate", of_router("image: 'ascend-operator:0.1.0'")),
    ("router-version-unknown", "router.podTemplate", of_router("image: mine")),
    ("engine-server", "decode.env[0]", env("VLLM_USE_RUST_FRONTEND", "1")),
    ("media-variable", "decode.env[0]", env("VLLM_IMAGE_FETCH_TIMEOUT", "60")),
    *(
        ("media-host", "model.mediaHosts[0]", f"model: {{mediaHosts: ['{entry}']}}")
        for entry in ("http://minio.svc", "*.svc", "a b", "minio:99999")
    ),
    ("unknown-field", "model.max_length", "model: {max_length: 5}"),
    ("unknown-field", "replicas", "replicas: 2"),
    ("field-value", "decode.replicas", "decode: {replicas: '2'}"),
    ("field-value", "decode.replicas", "decode: {replicas: true}"),
    ("field-value", "decode.replicas", "decode: {replicas: 100000}"),
    ("field-value", "decode.args[1]", "decode: {args: [--seed, 1]}"),
    ("field-value", "decode", "decode: null"),
    ("field-value", "decode.args[0]", r'decode: {args: ["a\0"]}'),
    ("spec-size", "", args(*["x" * 30000] * 10)),
    ("empty-role", "prefill", "prefill: null"),
    ("model-uri", "model.uri", "model: {uri: Qwen/Qwen3-8B}"),
    ("model-uri", "model.uri", "model: {uri: 'pvc://models/../etc'}"),
    ("model-uri", "model.draftUri", "model: {uri: 'hf://a/b', draftUri: 'modelscope://a/c'}"),
    ("model-uri", "model.adapters[0].uri", adapters("/models/a")),
    ("model-uri", "model.adapters[1].uri", adapters("hf://a/b", "modelscope://a/c")),
    ("model-cache", "model.cache", "model: {cache: {}}"),
    ("model-cache", "model.cache", "model: {cache: {claimName: a, hostPath: /a}}"),
    ("model-cache", "model.cache.claimName", "model: {cache: {claimName: My_Claim}}"),
    ("model-cache", "model.cache.hostPath", "model: {cache: {hostPath: models}}"),
    ("model-cache", "model.cache.hostPath", "model: {cache: {hostPath: /}}"),
    (
        "model-cache-flags",
        "decode.args[0]",
        f"model: {{uri: 'hf://a/b', {CACHE}}}, {args('--download-dir=/a')}",
    ),
    ("adapter-name", "model.adapters[1].name", adapters("hf://a/b", "hf://a/c", names="aa")),
    ("adapter-name", "model.adapters[0].name", adapters("hf://a/b", names=["test"])),
    ("adapter-name", "model.adapters[0].name", adapters("hf://a/b", more="servedName: a")),
    ("adapter-name", "model.adapters[0].name", adapters("hf://a/b", names=["a\n"])),
    ("adapter-experts", "decode.args[0]", f"{LORA}, {option(enable_fused_mc2=1)}", LITE),
    ("args-owned", "decode.args[0]", f"{LORA}, {args('--lora-modules', 'b=/b')}"),
    ("args-owned", "decode.args[0]", f"{LORA}, {args('--no-enable-lora')}"),
    ("ffn-feature", "model.adapters", f"{LORA}, ffn: {{}}"),
    ("env-owned", "decode.env[0]", adapters("hf://a/b") + ", " + env("VLLM_USE_MODELSCOPE", True)),
    *(
        ("request-flags-differ", "decode.args[0]", "prefill: {}, " + args(word))
        for word in (
            *("--tool_call_parser=hermes", "--reasoning-parser=qwen3", "--lora-modules=a=/a"),
            *("--enable-lora", "--max-lora-rank=64", "--allowed-local-media-path=/media"),
        )
    ),
    ("request-flags-differ", "prefill.args[0]", "prefill: {args: [--tool-call-parser=hermes]}"),
    ("pooling-prefill", "prefill", both("--convert=embed")),
    ("pooling-prefill", "prefill", "prefill: {}", DENSE, {"architecture": "BertModel"}),
    (
        "pooling-prefill",
        "prefill",
        both('--hf-overrides={"architectures": ["Qwen3ForSequenceClassification"]}'),
    ),
    ("max-length", "prefill.maxLength", "prefill: {maxLength: 40961}"),
    ("max-length", "decode.maxLength", "ffn: {}, decode: {maxLength: 40961}"),
    ("quantization-scheme", "model.uri", "", "Qwen3-32B-W4A16"),
    ("quantization-chip", "accelerator", sizes("tensor: 8, expert: true"), "DeepSeek-V4-Flash"),
    ("quantization-chip", "accelerator", "model: {quantization: mxfp8}"),
    ("quantization-chip", "accelerator", "accelerator: 310P, model: {quantization: fp8}"),
    ("quantization-cache", "prefill", "prefill: {}, kvTransfer: {mode: D2H}", "Qwen3-32B-W8A8C8"),
    (
        "quantization-blocks",
        "decode.parallelism",
        sizes("data: 2, tensor: 8"),
        "Qwen3-235B-A22B-FP8",
    ),
    ("quantization-blocks", "decode.parallelism", sizes("tensor: 32, expert: true"), "DeepSeek-R1"),
    ("quantization-blocks", "decode.parallelism", sizes("data: 16, tensor: 8"), "Kimi-K2.5"),
    ("recurrent-dtype", "model.dtype", "accelerator: 310P, " + sizes("tensor: 4"), HYBRID),
    (
        "runner-layout",
        "decode.parallelism",
        "accelerator: 310P, runtime: {modelRunner: V2}, " + sizes("pipeline: 2"),
    ),
    ("tensor-heads", "decode.parallelism.tensor", sizes("tensor: 16"), "DeepSeek-V4-Flash-W8A8"),
    *(("layer-partition", "decode.env", env(PARTITION, v)) for v in ("18,18", "35", "all", "")),
    (
        "layer-partition",
        "kvTransfer.extraConfig.prefill",
        ON_0_30 + "prefill: {}, kvTransfer: {extraConfig: {prefill: {pp_layer_partition: [36]}}}",
    ),
    ("layer-partition-differs", "prefill.env", ON_0_30 + STAGED),
    (
        "layer-partition-differs",
        "kvTransfer.extraConfig.prefill",
        ON_0_30
        + sizes("pipeline: 2", "prefill")
        + ", kvTransfer: {extraConfig: {prefill: {pp_layer_partition: '20,16'}}}",
    ),
    (
        "kv-connector-layout",
        "prefill.parallelism.tensor",
        "kvTransfer: {connector: MooncakeHybridConnector}, "
        + f"{sizes('tensor: 4', 'prefill')}, {sizes('tensor: 2')}",
        HYBRID,
    ),
    (
        "kv-state-pipeline",
        "prefill.parallelism.pipeline",
        "kvTransfer: {connector: MooncakeHybridConnector}, "
        + f"{sizes('tensor: 2, pipeline: 2', 'prefill')}, {sizes('tensor: 2')}",
        HYBRID,
    ),
    *(
        (
            "capture-sizes",
            "decode.args[0]",
            ON_0_30 + args(*words, "--additional-config.enable_flashcomm1=true", more=WIDE),
            MOE,
        )
        for words in (
            ["--cudagraph-capture-sizes", "1", "12"],
            ["--max-num-seqs=4"],
            ["-cc.cudagraph_capture_sizes=[4,64]", "--max-num-batched-tokens=32"],
        )
    ),
    ("mc2-buffer", "decode.env", f"accelerator: A3, decode: {{{SMALL_BUFFER}, {ON_16}}}", MOE),
    ("mc2-rows", "decode.args[0]", args("--max-num-seqs=257", more=ON_16), MOE),
    ("ffn-captured-links", "decode.graphMode", "ffn: {}, " + args(MANY_GRAPHS, more=GRAPHS)),
    ("ffn-fewer-graphs", "decode.graphMode", f"ffn: {{}}, decode: {{{GRAPHS}}}"),
    (
        "ffn-mc2-buffer",
        "ffn.env",
        f"{EXPERT_FFN}, env: [{{name: HCCL_BUFFSIZE, value: '200'}}]}}, {sizes('data: 2')}",
        MOE,
    ),
    ("ffn-mc2-rows", "decode.args", f"{EXPERT_FFN}}}, {sizes('data: 8')}", MOE),
    ("ffn-pod-network", "ffn", "ffn: {}"),
    ("privileged-part-of-node", "decode.podTemplate", f"decode: {{{PRIVILEGED}}}"),
    ("volcano-policy", "pool", "accelerator: A5, pool: a5-gang"),
    ("kv-pool-support", "kvPool", f"accelerator: 310P, {POOLED}"),
    ("kv-pool-support", "kvPool", f"{POOLED}, {args('--convert=embed')}"),
    ("kv-pool-support", "kvPool", f"{POOLED}, ffn: {{}}"),
    ("kv-pool-owned", "decode.env", f"{POOLED}, {env('PYTHONHASHSEED', 0)}"),
    ("env-ports", "decode.env[0]", env("HCCL_IF_BASE_PORT", 7080)),
    ("env-unread", "decode.env[0]", env("VLLM_PREFIX_CACHE_RETENTION_INTERVAL", 4096)),
    ("env-unread", "decode.env[0]", on("0.35.0rc1") + env("VLLM_OF_A_PLUGIN", 1)),
    ("env-ignored", "decode.env[0]", on("0.35.0rc1") + env("DYNAMIC_EPLB", True)),
    ("served-name", "model.servedName", "model: {servedName: 'a '}"),
    ("secret-name", "router.apiKeySecret", "router: {apiKeySecret: {name: My_Key, key: k}}"),
    ("unused-token", "model.tokenSecret", "model: {tokenSecret: {name: a, key: k}}"),
    ("pool", "pool", "pool: nowhere"),
    ("pool", "pool", "pool: a3-gang"),
    (
        "revision-size",
        "decode",
        args(f"--chat-template={'x' * 30000}", more="parallelism: {data: 512}"),
        MOE,
    ),
    ("unknown-architecture", "model.uri", "", DENSE, {"architecture": "NewForCausalLM"}),
    ("remote-code", "model.trustRemoteCode", "", DENSE, {"remote_code": True, "model_type": "own"}),
    ("max-length", "model.maxLength", "model: {maxLength: 40961}"),
    ("max-length", "model.maxLength", "model: {maxLength: 131073}", "Meta-Llama-3.1-70B"),
    (
        "beyond-trained-length",
        "model.maxLength",
        "model: {maxLength: 50000}, " + env("VLLM_ALLOW_LONG_MAX_MODEL_LEN", 1),
    ),
    ("quantization-method", "model.quantization", "model: {quantization: awq}"),
    ("quantization-method", "model.uri", "", DENSE, {"quantization": "gptq"}),
    ("quantization-method", "model.uri", "", DENSE, {"quantization": "fp8"}),
    ("quantization-mismatch", "model.quantization", "model: {quantization: ascend}", "Kimi-K2.5"),
    ("quantization-mismatch", "model.quantization", "model: {quantization: fp8}"),
    ("dtype", "model.dtype", "model: {quantization: ascend, dtype: float32}"),
    ("model-chip", "accelerator", "accelerator: 310P", LITE),
    ("310p-dtype", "model.dtype", "accelerator: 310P"),
    ("device-count", "decode.parallelism", sizes("data: 128, tensor: 8"), MOE),
    ("pod-size", "decode.parallelism", "accelerator: A3, pool: a3-gang, " + sizes("data: 3"), MOE),
    (
        "pod-size",
        "ffn.parallelism",
        "accelerator: A3, pool: a3-superpod, ffn: {}, " + sizes("data: 16"),
        LITE,
    ),
    ("dense-data-parallel", "decode.parallelism.data", sizes("data: 2"), VISION),
    ("dense-expert-parallel", "decode.parallelism.expert", sizes("expert: true")),
    ("tensor-heads", "decode.parallelism.tensor", sizes("tensor: 3")),
    ("tensor-heads", "decode.parallelism.tensor", sizes("tensor: 7"), VISION),
    ("tensor-heads", "decode.parallelism.tensor", sizes("tensor: 32"), HYBRID),
    ("tensor-width", "decode.parallelism", sizes("data: 5"), MOE),
    ("expert-count", "decode.parallelism", sizes("data: 16, expert: true"), "Mixtral-8x7B-v0.1"),
    ("uneven-experts", "decode.parallelism", sizes("data: 3, expert: true"), MOE),
    ("pipeline-depth", "decode.parallelism.pipeline", sizes("pipeline: 37")),
    (
        "pipeline-scheduling",
        "decode.args[0]",
        ON_0_30 + "decode: {parallelism: {pipeline: 2}, args: [--async-scheduling]}",
    ),
    ("context-parallel", "decode.parallelism", sizes("tensor: 8, decodeContext: 2")),
    ("context-parallel", "decode.parallelism", sizes("tensor: 2, decodeContext: 4"), LITE),
    ("memory-weights", "decode.parallelism", sizes("tensor: 2"), "Meta-Llama-3.1-70B"),
    ("memory-weights", "decode.parallelism", args("--gpu_memory_utilization", "0.2")),
    ("memory-weights", "decode.parallelism", "pool: a2-small", MOE),
    # Off A5, fp8 weights are widened to 16 bits as they load.
    ("memory-weights", "decode.parallelism", sizes("tensor: 16, expert: true"), "DeepSeek-R1"),
    ("memory-weights", "ffn.parallelism", "ffn: {}", "Qwen3-235B-A22B"),
    ("memory-request", "decode.parallelism", "model: {maxLength: 40960}", MOE),
    ("memory-fixed-cache", "decode.args[0]", args("--kv-cache-memory-bytes=1M")),
    ("memory-tight", "decode.parallelism", "", MOE),
    ("memory-unknown", "model", "model: {quantization: ascend}"),
    ("kv-needs-prefill", "kvTransfer", "kvTransfer: {}"),
    ("kv-chip", "prefill", "accelerator: 310P, prefill: {}"),
    ("kv-connector", "kvTransfer.connector", "prefill: {}, kvTransfer: {connector: NixlConnector}"),
    (
        "kv-layerwise",
        "kvTransfer.connector",
        "prefill: {}, kvTransfer: {connector: MooncakeLayerwiseConnector}",
    ),
    (
        "kv-owned",
        "kvTransfer.connector",
        "prefill: {}, kvTransfer: {mode: D2H, connector: MooncakeConnectorV2}",
    ),
    (
        "kv-owned",
        "kvTransfer.extraConfig",
        "prefill: {}, kvTransfer: {extraConfig: {decode: {tp_size: 2}}}",
    ),
    (
        "prefill-tensor",
        "prefill.parallelism",
        "kvTransfer: {connector: MooncakeConnectorV1}, "
        + f"{sizes('tensor: 2', 'prefill')}, {sizes('tensor: 4')}",
        LITE,
    ),
    ("kv-decode-layout", "decode.parallelism", "prefill: {}, " + sizes("prefillContext: 2")),
    ("kv-context-pods", "prefill.parallelism", sizes("tensor: 2, prefillContext: 8", "prefill")),
    (
        "kv-connector-layout",
        "decode.parallelism",
        "kvTransfer: {mode: D2H}, " + sizes("tensor: 16", "prefill") + ", " + sizes("tensor: 16"),
    ),
    ("kv-interleave", "prefill.args", ON_0_30 + context_prefill(), LITE),
    ("kv-interleave", "prefill.args", context_prefill(f"{INTERLEAVE}=64"), LITE),
    ("kv-interleave", "prefill.args", ON_0_30 + context_prefill(*SMALL_BLOCKS), LITE),
    ("kv-roles-differ", "decode.args[0]", "prefill: {}, " + args("--kv-cache-dtype=int8")),
    ("dbo-needs-ffn", "decode.dbo", "decode: {dbo: {enabled: true}}"),
    (
        "dbo-never-splits",
        "decode.dbo",
        "ffn: {}, " + args("--max-num-batched-tokens=8", more="dbo: {enabled: true}"),
    ),
    ("ffn-chip", "ffn.connector", "accelerator: A5, ffn: {connector: CAMP2P}"),
    ("ffn-graph", "decode.graphMode", "ffn: {}, decode: {graphMode: FullDecodeOnly}"),
    ("ffn-feature", "decode.args[0]", "ffn: {}, " + args("--enable_lora")),
    ("ffn-feature", "decode.args[0]", "ffn: {}, " + args("--spec-method=ngram", "--spec-tokens=2")),
    (
        "ffn-feature",
        "ffn.args[0]",
        "ffn: {args: [--additional-config.eplb_config.dynamic_eplb=1]}",
        LITE,
    ),
    (
        "ffn-feature",
        "decode.args[0]",
        "ffn: {}, " + option("parallelism: {tensor: 2, expert: true}", enable_flashcomm1=True),
        LITE,
    ),
    (
        "ffn-feature",
        "decode.args[0]",
        "ffn: {}, " + args("--attention-config.hisparse_config.device_buffer_size=4096"),
    ),
    ("ffn-feature", "decode.args[0]", "ffn: {}, " + args("--use-replayssm"), "Qwen3.5-27B-W8A8"),
    (
        "ffn-feature",
        "decode.args[0]",
        "ffn: {}, " + option("parallelism: {tensor: 2}", enable_flashcomm1=True),
        "Qwen3.5-27B-W8A8",
    ),
    ("ffn-model", "ffn", "ffn: {}, runtime: {release: 0.30.0rc2}", "GLM-5"),
    *(("ffn-model", "ffn", "ffn: {}", name) for name in (VISION, "Mixtral-8x7B-v0.1")),
    ("ffn-args", "ffn.args[0]", "ffn: {args: [--uvicorn-log-level=info]}"),
    ("ffn-args", "ffn.args[0]", "ffn: {args: [--max-num-seqs=4]}"),
    ("ffn-args", "ffn.args[0]", f"ffn: {{{drafting('mtp')}}}", LITE, {"prediction_layers": 1}),
    (
        "tensor-width",
        "decode.parallelism",
        f"ffn: {{}}, decode: {{parallelism: {{data: 3}}, {drafting('mtp')}}}",
        LITE,
        {"prediction_layers": 1},
    ),
    ("ffn-layout", "ffn.parallelism.tensor", sizes("tensor: 2", "ffn")),
    ("ffn-layout", "decode.parallelism.pipeline", "ffn: {}, " + sizes("pipeline: 2")),
    (
        "ffn-ranks",
        "ffn.parallelism",
        sizes("data: 3") + ", " + sizes("data: 2, expert: true", "ffn"),
        LITE,
    ),
    ("speculation-config", "decode.args[0]", f"decode: {{{drafting('mtp')}}}"),
    ("speculation-config", "decode.args[0]", f"decode: {{{drafting('eagle3')}}}"),
    ("speculation-config", "decode.args[0]", f"decode: {{{drafting('ngram', 0)}}}"),
    (
        "speculation-config",
        "decode.args[0]",
        f"decode: {{{WIDE}, {drafting('mtp')}}}",
        "Nemotron-3-Super-120B-A12B",
    ),
    ("draft-model", "model.draftUri", "model: {draftUri: 'hf://a/b'}"),
    ("draft-uninspected", "decode.args[0]", f"decode: {{{drafting('eagle3', model='a/b')}}}"),
    ("speculation-roles", "decode.args[0]", f"prefill: {{}}, decode: {{{drafting('ngram')}}}"),
    ("speculation-roles", "prefill.args[0]", f"prefill: {{{drafting('ngram')}}}"),
    ("speculation-tokens", "decode.args[0]", args("--spec-method=ngram", "--spec-tokens=16")),
    (
        "speculation-config",
        "decode.args[0]",
        "accelerator: 310P, runtime: {modelRunner: V2}, "
        + f"decode: {{{drafting('eagle3', model='a')}}}",
    ),
    (
        "speculation-layout",
        "decode.parallelism.decodeContext",
        "decode: {parallelism: {tensor: 2, decodeContext: 2}, "
        + drafting("ngram", num_speculative_tokens_per_batch_size=[[1, 8, 1]])
        + "}",
        LITE,
    ),
    (
        "speculation-tokens",
        "prefill.args[0]",
        f"prefill: {{{drafting('mtp')}}}, decode: {{{drafting('mtp', 3)}}}",
        HYBRID,
    ),
    ("args-syntax", "decode.args[0]", args("--seed 1")),
    ("args-syntax", "decode.args[0]", args("vllm", "serve")),
    ("args-syntax", "decode.args[0]", args("--seed")),
    ("args-syntax", "decode.args[0]", args("--enable-prefix-caching=false")),
    ("args-syntax", "decode.args[0]", args(f"--seed={10**30}")),
    ("args-unknown", "decode.args[0]", args("--max-num-seq-s=8")),
    ("args-unknown", "decode.args[0]", args("--max-num=8")),
    ("args-value", "decode.args[0]", args("--max-num-seqs=8k")),
    ("args-value", "decode.args[0]", args("--gpu-memory-utilization=90")),
    ("args-value", "decode.args[0]", args("--additional-config='{}'")),
    ("args-value", "decode.args[0]", args("--tool-call-parser=hermez")),
    ("args-value", "decode.args[0]", option(afd={"role": "attention"})),
    ("args-value", "decode.args[0]", option(scheduler_config={"enable_balance": True})),
    ("args-repeated", "decode.args[1]", args("--seed=1", "--seed=2")),
    (
        "args-repeated",
        "decode.args[1]",
        args('--additional-config={"refresh": true}', "--additional-config.enable_mlapo=false"),
    ),
    *(
        ("args-owned", "decode.args[0]", args(*words.split()))
        for words in (
            *("-tp 2", "-tp=2", "--tensor_parallel_size 2", "--tensor-par=2", "-dpl 2", "-n2"),
            *("--kv-transfer-config.kv_port=1", "--no-enforce-eager", "-qascend", "--port=1"),
            *("--ubatch-size=4", "--config=a.yaml", "-cc.cudagraph_mode=PIECEWISE"),
            "--disable-log-stats",
        )
    ),
    (
        "args-owned",
        "decode.args[0]",
        "ffn: {}, " + args("-cc.cudagraph_mode=PIECEWISE", more="graphMode: FullDecodeOnly"),
    ),
    ("args-secret", "decode.args[0]", args("--hf_token", "x")),
    ("args-reset", "decode.args[0]", args("-ac.backend=FLASH_ATTN")),
    ("args-reset", "decode.args[0]", option(pd_tp_ratio=2)),
    ("batch-limits", "decode.args[0]", args("--max-num-seqs=9", "--max-num-batched-tokens=8")),
    (
        "batch-limits",
        "decode.args[0]",
        args("--no-enable-chunked-prefill", "--max-num-batched-tokens=1k"),
    ),
    ("block-size", "decode.args[0]", args("--block_size", "64", "--no-enable-prefix-caching")),
    ("block-size", "decode.args[0]", args("--block-size=16"), "DeepSeek-V4-Flash"),
    (
        "hybrid-block-size",
        "decode.args[0]",
        args("--block-size=256", more="parallelism: {tensor: 2}"),
        HYBRID,
    ),
    (
        "hybrid-block-too-large",
        "decode.args[0]",
        on("0.23.0.post1") + args("--block-size=4096", more="parallelism: {tensor: 2}"),
        HYBRID,
    ),
    (
        "hybrid-cache-manager",
        "decode.args[0]",
        args("--disable_hybrid_kv_cache_manager", more="parallelism: {tensor: 2}"),
        HYBRID,
    ),
    (
        "draft-tensor",
        "decode.args[0]",
        f"decode: {{{drafting('mtp', draft_tensor_parallel_size=2)}}}",
        LITE,
        {"prediction_layers": 1},
    ),
    (
        "parser-plugin",
        "decode.args[0]",
        on("0.23.0.post1")
        + args(
            "--reasoning-parser-plugin=/a.py",
            "--reasoning-parser=a",
            more="parallelism: {tensor: 16}",
        ),
    ),
    *(
        ("ffn-compilation", "decode", f"ffn: {{}}, decode: {{graphMode: FullDecodeOnly, {fields}}}")
        for fields in (
            "args: [--additional-config.ascend_compilation_config.enable_static_kernel=true]",
            "env: [{name: VLLM_USE_BREAKABLE_CUDAGRAPH, value: '0'}]",
        )
    ),
    ("kv-cache-type", "decode.args[0]", args("--kv-cache-dtype=fp8")),
    (
        "kv-cache-type",
        "decode.args[0]",
        on("0.23.0.post1") + args("--kv-cache-dtype=int8_per_token_head", more=WIDE),
        "GLM-5",
    ),
    ("args-companion", "decode.args[0]", args("--enable-auto-tool-choice")),
    ("args-companion", "decode.args[0]", args("--no-enable-chunked-prefill", more=WIDE), HYBRID),
    (
        "batch-limits",
        "decode.args[0]",
        args("--enable-lora", "--spec-method=ngram", "--spec-tokens=8"),
    ),
    (
        "speculation-config",
        "decode.args[0]",
        args("--async-scheduling", "--spec-method=ngram", "--spec-tokens=1"),
    ),
    (
        "option-layout",
        "decode.args[0]",
        sizes("tensor: 16", "prefill")
        + ", "
        + option(
            "parallelism: {data: 2, tensor: 16}",
            scheduler_config={"dyntra_lb_config": {"enabled": True}},
        ),
        MOE,
    ),
    ("option-role", "decode.args[0]", option(recompute_scheduler_enable="true")),
    (
        "option-role",
        "decode.args[0]",
        "prefill: {}, " + option(scheduler_config={"enable_balance_scheduling": 1}),
    ),
    ("option-needs", "decode.args[0]", "prefill: {}, " + option(enable_kv_nz=True)),
    (
        "option-needs",
        "decode.args[0]",
        ON_0_30 + option(finegrained_tp_config={"lmhead_tensor_parallel_size": 1}),
    ),
    (
        "option-layout",
        "decode.args[0]",
        option(WIDE, finegrained_tp_config={"lmhead_tensor_parallel_size": 8}),
        MOE,
    ),
    ("option-no-effect", "decode.args[0]", option(enable_shared_expert_dp=True), LITE),
    (
        "option-no-effect",
        "decode.args[0]",
        option("graphMode: Eager", ascend_compilation_config={"enable_npugraph_ex": True}),
    ),
    ("env-syntax", "decode.env[0]", env("A=B", 1)),
    ("env-syntax", "decode.env[0]", "decode: {env: [{name: A, valueFrom: {secretRef: {}}}]}"),
    *(
        ("env-owned", "decode.env[0]", env(name, 1))
        for name in ("HCCL_IF_IP", "AIS_ROLE", "ASCEND_SANDBOX_CHIP")
    ),
    (
        "env-owned",
        "decode.podTemplate",
        container("env: [{name: ASCEND_RT_VISIBLE_DEVICES, value: '3'}]"),
    ),
    ("env-owned", "decode.env[0]", "model: {uri: 'hf://a/b'}, " + env("VLLM_USE_MODELSCOPE", True)),
    ("env-secret", "decode.env[0]", env("HF_TOKEN", "x")),
    ("env-ports", "decode.env[0]", env("HCCL_IF_BASE_PORT", 20000)),
    ("env-conflict", "decode.env[0]", env("TASK_QUEUE_ENABLE", 2)),
    (
        "env-conflict",
        "ffn.env[0]",
        "decode: {graphMode: FullDecodeOnly}, " + env("TASK_QUEUE_ENABLE", 2, "ffn"),
    ),
    ("env-conflict", "ffn.env[0]", env("RANK_TABLE_FILE", "/ranks.json", "ffn")),
    (
        "env-conflict",
        "decode.podTemplate",
        "ffn: {}, " + container("env: [{name: RANK_TABLE_FILE, value: /ranks.json}]"),
    ),
    ("env-not-expanded", "decode.env[0]", env("LD_PRELOAD", "a:$LD_PRELOAD")),
    ("env-replaced", "decode.env[0]", env("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 60)),
    ("pod-shape", "decode.podTemplate.nodeSelector", "decode: {podTemplate: {nodeSelector: {}}}"),
    (
        "pod-shape",
        "decode.podTemplate.metadata",
        "decode: {podTemplate: {metadata: {labels: {a: 'b c'}}}}",
    ),
    ("pod-shape", "router.podTemplate.spec", pod("containers: {name: router}", "router")),
    ("pod-shape", "decode.podTemplate.spec", container("resources: {limits: {memory: 8GB}}")),
    ("pod-shape", "decode.podTemplate.spec", pod("volumes: [{name: a}, {name: a}]")),
    (
        "pod-owned",
        "decode.podTemplate.metadata",
        "decode: {podTemplate: {metadata: {labels: {ascend-inference.dev/role: x}}}}",
    ),
    *(
        ("pod-owned", "decode.podTemplate.spec", change)
        for change in (
            *map(pod, ("restartPolicy: Always", "hostNetwork: true", "containers: null")),
            *map(pod, ("nodeSelector: {accelerator-type: module-a3-16}", "schedulerName: volcano")),
            *map(container, ("command: [sh]", "image: other", "readinessProbe: null")),
            container("resources: {limits: {huawei.com/Ascend910: 4}}"),
        )
    ),
    ("pod-merged", "decode.podTemplate", pod("containers: [{name: vllm}]")),
    ("pod-merged", "decode.podTemplate", container("resources: {limits: {memory: 1Gi}}")),
    ("pod-merged", "decode.podTemplate", container("volumeMounts: [{name: a, mountPath: /a}]")),
    (
        "pod-merged",
        "decode.podTemplate",
        pod("containers: [{name: a, image: a, ports: [{containerPort: 16000}]}]"),
    ),
    ("label-syntax", "topologyKey", "topologyKey: a b"),
    ("image-name", "runtime.image", "runtime: {image: 'a b'}"),
    ("image-chip", "runtime.image", f"runtime: {{image: '{IMAGE}:v0.30.0rc2-a3'}}"),
    ("image-chip", "runtime.image", f"accelerator: A3, runtime: {{image: '{IMAGE}:v0.30.0rc2'}}"),
    (
        "plugin-engine-version",
        "runtime.image",
        f"ffn: {{}}, runtime: {{image: '{IMAGE}:v0.19.1rc1'}}",
    ),
    ("engine-version", "runtime.image", f"runtime: {{image: '{IMAGE}:v0.19.1rc1'}}"),
    ("model-runner", "runtime.modelRunner", "ffn: {}, runtime: {modelRunner: V1}"),
    ("model-runner", "runtime.modelRunner", ON_0_30 + sizes("prefillContext: 2")),
    (
        "sampler-support",
        "runtime.sampler",
        "runtime: {sampler: AscendC}",
        DENSE,
        {"vocabulary": 300000},
    ),
    ("sampler-support", "runtime.sampler", "accelerator: A5, runtime: {sampler: AscendC}"),
    ("never-run-on-hardware", "runtime.sampler", "runtime: {sampler: AscendC}"),
    ("rollout-stuck", "rollout", "rollout: {maxSurge: 0, maxUnavailable: 0}"),
    (
        "router-buffer",
        "router.limits.maxBufferedBytes",
        "router: {limits: {maxBodyBytes: 1000000000}}",
    ),
    ("no-serving-path", "prefill.replicas", "prefill: {replicas: 0}"),
    ("autoscale", "decode.replicas", "decode: {replicas: 1, autoscale: {max: 2}}"),
    ("autoscale", "decode.autoscale", "decode: {autoscale: {min: 3, max: 2}}"),
    ("autoscale", "scaling.idleSeconds", "scaling: {idleSeconds: 60}"),
    (
        "autoscale",
        "scaling.targets.firstTokenSeconds",
        "prefill: {}, decode: {autoscale: {max: 2}}, scaling: {targets: {firstTokenSeconds: 2}}",
    ),
    (
        "scaling-bounds",
        "scaling",
        "prefill: {autoscale: {max: 1}}, scaling: {minPrefillPerDecode: 2}",
    ),
    ("scaling-bounds", "scaling", "scaling: {minPrefillPerDecode: 1}"),
    (
        "scaling-bounds",
        "scaling",
        "prefill: {}, scaling: {minPrefillPerDecode: 2, maxPrefillPerDecode: 1}",
    ),
    (
        "scaling-bounds",
        "scaling",
        "prefill: {}, decode: {replicas: 1}, scaling: {maxPrefillPerDecode: 0.5}",
    ),
    ("waiver", "waive[0]", "waive: [memory]"),
    ("waiver", "waive[0]", "waive: [tensor-heads]"),
]

SOUND = [
    (context_prefill(), LITE),
    (ON_0_30 + context_prefill(*SMALL_BLOCKS, "--block-size=128"), LITE),
    (sizes("pipeline: 2, prefillContext: 8", "prefill"),),
    ("router: {service: {type: LoadBalancer}, allowAnonymous: true}",),
    ("router: {service: {type: NodePort}, apiKeySecret: {name: a, key: b}}",),
    ("model: {mediaHosts: [minio, 'minio.storage.svc:9000', '[fd00::1]:80']}",),
    ("",),
    ("model: {maxLength: 40960}",),
    ("model: {maxLength: 65536}, " + args("--hf-overrides.max_position_embeddings=65536"),),
    (ON_0_30 + args("--block-size=128", "-O3", "--seed", "-1", "--max_num_batched_tokens", "8k"),),
    (args("--block-size=64", "--no-enable-prefix-caching", "--no-enable-chunked-prefill"),),
    (args("--block-size=1024", more="parallelism: {tensor: 2}"), HYBRID),
    (args("--seed=1", "--seed", "1", "-cc.cudagraph_mode=FULL_DECODE_ONLY"),),
    ("timeouts: {stallSeconds: 0}, " + args("--disable-log-stats"),),
    (sizes("tensor: 16"),),
    (f"ffn: {{}}, decode: {{{drafting('deepseek_mtp', 3)}}}", LITE, {"prediction_layers": 1}),
    (f"{POOLED}, prefill: {{}}, ffn: {{}}",),
    (adapters("hf://a/b@v1", more=CACHE),),
    (ON_0_30 + sizes("tensor: 16, decodeContext: 2"),),
    (sizes("tensor: 2, pipeline: 2", "prefill"),),
    (sizes("tensor: 2") + ", " + sizes("data: 2, expert: true", "ffn"), LITE),
    ("accelerator: A5, " + sizes("tensor: 16, expert: true"), "DeepSeek-R1"),
    (f"model: {{draftUri: 'hf://a/b'}}, {args('--spec-method=eagle3', '--spec-tokens=2')}",),
    ("prefill: {}, kvTransfer: {mode: D2D, connector: MooncakeD2RHConnectorV1}",),
    ("prefill: {replicas: 3}, scaling: {minPrefillPerDecode: 1.5, maxPrefillPerDecode: 1.5}",),
    ("decode: {args: null, dbo: {enabled: false, decodeTokenThreshold: 32}}",),
    ("decode: {env: [{name: HF_TOKEN, valueFrom: {secretKeyRef: {name: a, key: b}}}]}",),
    (f"{LORA}, {both('--max-lora-rank=64', '--tool-call-parser=hermes')}",),
    (f"{LORA}, prefill: {{}}, {args('--enable-lora', '--max-lora-rank=16')}",),
    (both("--runner=generate"), DENSE, {"architecture": "BertModel"}),
    ("prefill: {maxLength: 1024}, decode: {maxLength: 40960}",),
    (ON_0_30 + STAGED + ", kvTransfer: {extraConfig: {prefill: {pp_layer_partition: '20, 16'}}}",),
    (STAGED + ", kvTransfer: {connector: MooncakeConnectorV2}",),
    (ON_0_30 + STAGED.replace("pipeline: 2", "pipeline: 5").replace("20,16", "7,7,7,8,7"),),
    (sizes("tensor: 2"), "Qwen3-32B-W8A8C8"),
    (sizes("data: 2, tensor: 8, expert: true"), "Qwen3-235B-A22B-FP8"),
    ("accelerator: A5, " + sizes("tensor: 8, expert: true"), "DeepSeek-V4-Flash"),
    (sizes("data: 2, tensor: 8, expert: true"), "Kimi-K2.5"),
    (
        "accelerator: 310P, model: {dtype: float16}, runtime: {release: 0.30.0rc2}, "
        + sizes("tensor: 4, expert: true"),
        HYBRID,
    ),
    (args("--spec-method=ngram", "--spec-tokens=15"),),
    (args("--max-num-seqs=8", "--additional-config.enable_flashcomm1=true", more=WIDE), MOE),
    (f"decode: {{parallelism: {{tensor: 8}}, {PRIVILEGED}}}",),
    (env("TASK_QUEUE_ENABLE", 2, "prefill"),),
    (env("TASK_QUEUE_ENABLE", 2, "ffn"),),
    ("ffn: {}, " + env("RANK_TABLE_FILE", "/ranks.json", "prefill"),),
    (env("HCCL_HOST_SOCKET_PORT_RANGE", "60000-60100"),),
    (container("resources: {limits: {memory: 64Gi, cpu: 8}}, startupProbe: null"),),
    (pod("volumes: [{name: shm, emptyDir: {medium: Memory}}], affinity: {nodeAffinity: null}"),),
    (pod("tolerations: [{operator: Exists}], nodeSelector: {example.org/rack: '7'}", "router"),),
    (f"ffn: {{}}, runtime: {{image: '{IMAGE}:v0.35.0rc1'}}",),
]


@pytest.mark.parametrize("case", BROKEN, ids=lambda case: case[0])
def test_a_rule_finds_what_breaks_it(case):
    rule, field, *given = case
    verdict = judge(*given)
    found = [finding for finding in verdict.findings if finding.rule == rule]
    assert any(f.field.startswith(f"spec.{field}".rstrip(".")) for f in found), verdict.findings
    assert all(finding.message and finding.fix for finding in found)
    assert verdict.accepted == (topics.BY_ID[rule].severity == "warning"), verdict.errors


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_spec_passes_and_renders(case):
    verdict = judge(*case)
    assert not verdict.errors
    assert rendering.pods(verdict.spec)


TESTED_APART = {"service-name", "no-weights", "model-unpinned"}


def test_every_rule_is_tested_and_documented_once():
    assert {case[0] for case in BROKEN} | TESTED_APART == set(topics.BY_ID)
    assert sum(map(len, topics.RULES.values())) == len(topics.BY_ID)
    assert all(f"| `{rule}` |" in catalogue.markdown() for rule in topics.BY_ID)


# Stored manifests may list any of these, so none can go or become unwaivable.
RELEASED_WAIVERS = """
310p-dtype args-companion args-reset args-unknown args-value beyond-trained-length block-size
context-parallel dbo-never-splits draft-uninspected dtype empty-role engine-version env-not-expanded
env-replaced ffn-window image-chip kv-cache-type kv-connector kv-interleave kv-roles-differ
max-length memory-fixed-cache memory-request memory-tight memory-unknown memory-weights model-chip
model-unpinned never-run-on-hardware no-serving-path no-weights option-layout option-needs
option-no-effect option-role quantization-method quantization-mismatch remote-code rollout-gap
speculation-config speculation-roles speculation-tokens uneven-experts unknown-architecture
unused-token
"""


def test_a_bfloat16_model_on_310p_is_refused_and_not_only_warned_of():
    assert rules(judge("accelerator: 310P").errors) == {"310p-dtype"}


def test_released_waivers_stay_valid():
    assert judge({"waive": RELEASED_WAIVERS.split()}).accepted


@pytest.mark.parametrize("word", ["--enforce-eager", "-cc.cudagraph_mode=FULL"])
def test_ffn_ranks_take_their_graph_mode_from_decode(word):
    (error,) = judge({"ffn": {"args": [word]}}).errors
    assert "spec.decode.graphMode" in error.fix


@pytest.mark.parametrize("name", ["", "Qwen", "8b", "a.b", "a" * 64, "a\n"])
def test_a_name_must_suit_a_service(name):
    assert rules(review(name, spec(), Site(), None).errors) == {"service-name"}


def test_a_folder_without_weights_is_warned_of():
    assert "no-weights" in rules(judge(has_weights=False).warnings)
    assert "no-weights" not in rules(judge(args("--load-format=dummy"), has_weights=False).warnings)


def test_modelslim_weights_need_their_description():
    quantised = "model: {quantization: ascend}"
    assert rules(judge(quantised, has_weights=True).errors) == {"quantization-mismatch"}
    assert judge(quantised, has_weights=True, model_slim=ModelSlim()).accepted


def test_all_findings_come_at_once_even_beside_schema_faults():
    verdict = judge(
        "accelerator: a2, kvTransfer: {}, decode: {paralelism: {tensor: 3}, args: [--port, 80]}"
    )
    expected = {"field-value", "unknown-field", "kv-needs-prefill", "tensor-heads", "args-owned"}
    assert rules(verdict.errors) == expected
    assert {"Write A2.", "Write parallelism."} <= {error.fix for error in verdict.errors}
    assert verdict.spec is None


def test_a_waiver_turns_only_its_own_rule_into_a_warning():
    verdict = judge("waive: [memory-weights], " + args("--block-size=16"), "Qwen3-32B")
    assert rules(verdict.errors) == {"block-size"}
    assert "memory-weights" in rules(verdict.warnings)
    assert "tensor-heads" in rules(judge("waive: [tensor-heads], " + sizes("tensor: 3")).errors)


@pytest.mark.parametrize(
    "change",
    [
        *(args(word) for word in ("--api-key=s3cr3t", "--api-key s3cr3t", "--apikey=s3cr3t")),
        args("--hf-token", "s3cr3t"),
        env("MODELSCOPE_API_TOKEN", "s3cr3t"),
        env("HF_TOKEN=s3cr3t", ""),
        "model: {uri: 'https://me:s3cr3t@hub.example/a'}",
    ],
)
def test_no_finding_repeats_a_secret(change):
    verdict = judge(change)
    assert verdict.errors
    assert "s3cr3t" not in str(verdict.findings)


def test_rules_that_need_the_model_wait_for_it():
    unfit = spec(args("--block-size=16", more="parallelism: {data: 2, tensor: 3}"), BIG)
    assert review("test", unfit, Site(), None).accepted
