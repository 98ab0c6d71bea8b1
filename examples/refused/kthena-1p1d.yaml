# The Kthena guide's deployment, carried over as written. `aisctl validate` refuses it:
# its connector settings declare two data-parallel ranks that do not exist, on ports that Mooncake
# takes at random. Without the two --kv-transfer-config items it is accepted.
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata: {name: kthena}
spec:
  accelerator: A2
  model:
    uri: pvc://models/DeepSeek-V2-Lite
    maxLength: 8192
  prefill:
    parallelism: {tensor: 2}
    args:
      - --max-num-batched-tokens=8192
      - --gpu-memory-utilization=0.8
      - '--kv-transfer-config={"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer",
        "kv_port": 20001, "kv_connector_extra_config": {"prefill": {"dp_size": 2, "tp_size": 2},
        "decode": {"dp_size": 2, "tp_size": 2}}}'
  decode:
    parallelism: {tensor: 2}
    graphMode: Eager
    args:
      - --max-num-batched-tokens=16384
      - --gpu-memory-utilization=0.8
      - '--kv-transfer-config={"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer",
        "kv_port": 20002, "kv_connector_extra_config": {"prefill": {"dp_size": 2, "tp_size": 2},
        "decode": {"dp_size": 2, "tp_size": 2}}}'
