# field: spec.decode.args
# On model runner V1 a graph must hold one sequence with all its drafts, or the worker raises after
# the weights have loaded. Upstream: vllm/config/compilation.py
# (adjust_cudagraph_sizes_for_spec_decode)
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata:
  name: graphs-smaller-than-a-step
spec:
  accelerator: A3
  model:
    uri: pvc://models/DeepSeek-R1-W8A8
    maxLength: 32768
    quantization: ascend
  runtime:
    release: 0.30.0rc2
  decode:
    parallelism: {data: 2, tensor: 8, expert: true}
    args: ['--speculative-config={"method": "mtp", "num_speculative_tokens": 3}', '--compilation-config={"cudagraph_capture_sizes": [1, 2]}']
