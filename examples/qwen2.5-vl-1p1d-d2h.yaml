# The same image chat, with KV staged in decode's host memory. Derived: no D2H recipe is published.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: qwen25-vl-d2h}
spec:
  accelerator: A2
  model:
    uri: pvc://models/Qwen2.5-VL-7B-Instruct
    servedName: qwen25vl
    maxLength: 40000
    trustRemoteCode: true
  kvTransfer: {mode: D2H}
  prefill: &role
    args: [--seed=1024, --no-enable-prefix-caching, --max-num-batched-tokens=40000,
           --gpu-memory-utilization=0.9]
    env: [{name: OMP_PROC_BIND, value: "false"}, {name: OMP_NUM_THREADS, value: "10"}]
  decode: *role
