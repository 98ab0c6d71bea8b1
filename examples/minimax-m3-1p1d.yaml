# MiniMax-M3 W8A8 with its DSpark draft on three A3 nodes: one reads prompts, and two generate.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: minimax-m3}
spec:
  accelerator: A3
  model: {uri: "pvc://models/MiniMax-M3-W8A8", draftUri: "pvc://models/MiniMax-M3-DSpark",
          servedName: minimax-m3, maxLength: 133000, quantization: ascend, trustRemoteCode: true}
  kvTransfer:
    connector: MooncakeConnectorV1
    extraConfig: {use_ascend_direct: true, prefill: {pp_layer_partition: "16,15,15,14"}}
  prefill:
    parallelism: {tensor: 4, pipeline: 4, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=minimax_m3, --reasoning-parser=minimax_m3,
           --max-num-seqs=32, --max-num-batched-tokens=8192, --gpu-memory-utilization=0.92,
           --enable-chunked-prefill, --enable-prefix-caching, --disable-hybrid-kv-cache-manager,
           &media '--limit-mm-per-prompt={"image": 1, "video": 0}',
           &dspark '--speculative-config={"method": "dspark", "num_speculative_tokens": 7,
            "enforce_eager": true}',
           '--additional-config={"enable_cpu_binding": true, "enable_flashcomm1": true,
            "enable_shared_expert_dp": true, "multistream_overlap_shared_expert": true,
            "weight_nz_mode": 2, "ascend_compilation_config": {"fuse_norm_quant": false}}']
    env: [{name: HCCL_BUFFSIZE, value: "1024"}, {name: VLLM_PP_LAYER_PARTITION, value: "16,15,15,14"},
          &allocator {name: PYTORCH_NPU_ALLOC_CONF, value: "expandable_segments:True"}]
  decode:
    parallelism: {data: 8, tensor: 4, expert: true}
    args: [--enable-auto-tool-choice, --tool-call-parser=minimax_m3, --reasoning-parser=minimax_m3,
           --max-num-seqs=128, --max-num-batched-tokens=32768, --gpu-memory-utilization=0.92,
           --enable-chunked-prefill, --enable-prefix-caching, --disable-hybrid-kv-cache-manager,
           *media, *dspark,
           '--additional-config={"enable_cpu_binding": true, "enable_flashcomm1": true,
            "enable_shared_expert_dp": true, "multistream_overlap_shared_expert": true,
            "weight_nz_mode": 2, "ascend_compilation_config": {"fuse_norm_quant": false},
            "enable_fused_mc2": 0}']
    env: [{name: HCCL_BUFFSIZE, value: "2048"}, {name: HCCL_OP_EXPANSION_MODE, value: AIV}, *allocator]
