# Generated from the API types by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ascendinferenceservices.ascend-inference.dev
spec:
  group: ascend-inference.dev
  scope: Namespaced
  names:
    kind: AscendInferenceService
    plural: ascendinferenceservices
    singular: ascendinferenceservice
    shortNames:
    - ais
    categories:
    - all
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Accepted
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].status
    - name: Prefill
      type: string
      jsonPath: .status.prefill
    - name: Decode
      type: string
      jsonPath: .status.decode
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Rollout
      type: string
      jsonPath: .status.conditions[?(@.type=="RolledOut")].reason
    - name: Model
      type: string
      jsonPath: .spec.model.uri
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        required:
        - spec
        description: A language model on Huawei Ascend NPUs, with an OpenAI-compatible API.
        properties:
          spec:
            properties:
              accelerator:
                description: The Ascend chip that every role runs on.
                enum:
                - A2
                - A3
                - A5
                - 310P
                type: string
              pool:
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
                description: 'A node pool named in the Helm values. Default: the accelerator''s own.'
              model:
                properties:
                  uri:
                    description: 'Where the weights are: hf://org/name[@revision], modelscope://org/name[@revision],
                      pvc://claim/path or hostpath:///path.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  servedName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'The model name that clients ask for. Default: the resource''s name.'
                  maxLength:
                    maximum: 67108864
                    minimum: 1
                    type: integer
                    description: 'The longest request in tokens, prompt and answer together. Default:
                      the model''s limit.'
                  dtype:
                    enum:
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    description: 'The type of weights and activations. Default: the model''s.'
                  quantization:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'The quantisation method, such as "ascend" for ModelSlim checkpoints.
                      Default: the model''s.'
                  trustRemoteCode:
                    default: false
                    description: Let the engine run Python code that ships with the model.
                    type: boolean
                  draftUri:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A draft model for speculative decoding, in the forms of uri. It becomes
                      the "model" of each role's --speculative-config.
                  adapters:
                    description: LoRA adapters. Every role loads them, and a request picks one by its
                      name.
                    items:
                      properties:
                        name:
                          description: The model name by which clients ask for this adapter.
                          maxLength: 253
                          minLength: 1
                          type: string
                        uri:
                          description: Where its files are, in the forms of model.uri.
                          maxLength: 1024
                          minLength: 1
                          type: string
                      required:
                      - name
                      - uri
                      type: object
                    maxItems: 64
                    type: array
                  tokenSecret:
                    properties:
                      name:
                        description: A Secret in the service's namespace.
                        maxLength: 253
                        minLength: 1
                        type: string
                      key:
                        description: The key in that Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: The hub token for a gated or private model.
                  cache:
                    properties:
                      claimName:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: A ReadWriteMany claim in the service's namespace. Give this or hostPath.
                      hostPath:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: A folder on each node, which is made if it is missing.
                    type: object
                    description: 'Where hub weights and compiled graphs are kept between starts. Default:
                      the pool''s modelCache. Without either, every pod downloads and compiles at each
                      start.'
                  mediaHosts:
                    description: Hosts inside the cluster or on a private network from which requests
                      may name images, audio and video, as name or name:port. Public hosts need no entry.
                      A change restarts no engine.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                required:
                - uri
                type: object
                description: The model to serve.
              prefill:
                properties:
                  parallelism:
                    properties:
                      data:
                        default: 1
                        description: Data-parallel ranks in one instance. For mixture-of-experts models;
                          scale a dense model with replicas.
                        maximum: 512
                        minimum: 1
                        type: integer
                      tensor:
                        default: 1
                        description: Devices that share each layer.
                        maximum: 512
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages that share the layers.
                        maximum: 512
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Spread whole experts over the data and tensor ranks.
                        type: boolean
                      prefillContext:
                        default: 1
                        description: Devices that share a long prompt. Multiplies the device count.
                        maximum: 512
                        minimum: 1
                        type: integer
                      decodeContext:
                        default: 1
                        description: Tensor ranks that share a request's KV cache. Takes no further devices.
                        maximum: 512
                        minimum: 1
                        type: integer
                    type: object
                    description: How one instance is spread over devices. Pods, ranks and ports all follow
                      from it.
                    default: {}
                  args:
                    description: Further vLLM flags, one word to an item, in any spelling that vLLM takes.
                    items:
                      maxLength: 32768
                      type: string
                    maxItems: 256
                    type: array
                  env:
                    description: Further environment variables.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                        value:
                          maxLength: 32768
                          type: string
                          description: 'Its value, taken literally: $(NAME) is not expanded.'
                        valueFrom:
                          type: object
                          description: A source for the value, as in a container's env.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    maxItems: 256
                    type: array
                  podTemplate:
                    description: Pod metadata and spec, merged over the rendered pod. Its container is
                      named "engine".
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    maximum: 256
                    minimum: 0
                    type: integer
                    description: How many instances run. Leave it out to start with 1 and scale the AscendInferenceRole.
                  autoscale:
                    properties:
                      min:
                        default: 1
                        description: The fewest instances. With 0, the role sleeps while the service is
                          idle.
                        maximum: 256
                        minimum: 0
                        type: integer
                      max:
                        description: The most instances.
                        maximum: 256
                        minimum: 1
                        type: integer
                    required:
                    - max
                    type: object
                    description: Let the operator choose the count from the traffic, in place of replicas.
                  graphMode:
                    enum:
                    - Eager
                    - FullDecodeOnly
                    type: string
                    description: 'Default: FullDecodeOnly on a decode role without ffn, and Eager elsewhere.
                      FFN ranks follow decode''s mode.'
                  maxLength:
                    maximum: 67108864
                    minimum: 1
                    type: integer
                    description: 'The longest request that this role takes, in tokens. Default: model.maxLength.'
                type: object
                description: Instances that read prompts and hand the KV cache to decode. Without it decode
                  does both.
              decode:
                properties:
                  parallelism:
                    properties:
                      data:
                        default: 1
                        description: Data-parallel ranks in one instance. For mixture-of-experts models;
                          scale a dense model with replicas.
                        maximum: 512
                        minimum: 1
                        type: integer
                      tensor:
                        default: 1
                        description: Devices that share each layer.
                        maximum: 512
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages that share the layers.
                        maximum: 512
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Spread whole experts over the data and tensor ranks.
                        type: boolean
                      prefillContext:
                        default: 1
                        description: Devices that share a long prompt. Multiplies the device count.
                        maximum: 512
                        minimum: 1
                        type: integer
                      decodeContext:
                        default: 1
                        description: Tensor ranks that share a request's KV cache. Takes no further devices.
                        maximum: 512
                        minimum: 1
                        type: integer
                    type: object
                    description: How one instance is spread over devices. Pods, ranks and ports all follow
                      from it.
                    default: {}
                  args:
                    description: Further vLLM flags, one word to an item, in any spelling that vLLM takes.
                    items:
                      maxLength: 32768
                      type: string
                    maxItems: 256
                    type: array
                  env:
                    description: Further environment variables.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                        value:
                          maxLength: 32768
                          type: string
                          description: 'Its value, taken literally: $(NAME) is not expanded.'
                        valueFrom:
                          type: object
                          description: A source for the value, as in a container's env.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    maxItems: 256
                    type: array
                  podTemplate:
                    description: Pod metadata and spec, merged over the rendered pod. Its container is
                      named "engine".
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    maximum: 256
                    minimum: 0
                    type: integer
                    description: How many instances run. Leave it out to start with 1 and scale the AscendInferenceRole.
                  autoscale:
                    properties:
                      min:
                        default: 1
                        description: The fewest instances. With 0, the role sleeps while the service is
                          idle.
                        maximum: 256
                        minimum: 0
                        type: integer
                      max:
                        description: The most instances.
                        maximum: 256
                        minimum: 1
                        type: integer
                    required:
                    - max
                    type: object
                    description: Let the operator choose the count from the traffic, in place of replicas.
                  graphMode:
                    enum:
                    - Eager
                    - FullDecodeOnly
                    type: string
                    description: 'Default: FullDecodeOnly on a decode role without ffn, and Eager elsewhere.
                      FFN ranks follow decode''s mode.'
                  maxLength:
                    maximum: 67108864
                    minimum: 1
                    type: integer
                    description: 'The longest request that this role takes, in tokens. Default: model.maxLength.'
                  dbo:
                    properties:
                      enabled:
                        default: false
                        description: Split each step in two, so that attention and FFN devices work at
                          once. Needs ffn.
                        type: boolean
                      decodeTokenThreshold:
                        default: 32
                        description: The fewest tokens at which a step of decodes alone is split.
                        maximum: 1048576
                        minimum: 2
                        type: integer
                      prefillTokenThreshold:
                        default: 512
                        description: The fewest tokens at which any other step is split.
                        maximum: 1048576
                        minimum: 2
                        type: integer
                    type: object
                    description: Dual-batch overlap.
                    default: {}
                type: object
                description: Instances that generate tokens.
              ffn:
                properties:
                  parallelism:
                    properties:
                      data:
                        default: 1
                        description: Data-parallel ranks in one instance. For mixture-of-experts models;
                          scale a dense model with replicas.
                        maximum: 512
                        minimum: 1
                        type: integer
                      tensor:
                        default: 1
                        description: Devices that share each layer.
                        maximum: 512
                        minimum: 1
                        type: integer
                      pipeline:
                        default: 1
                        description: Stages that share the layers.
                        maximum: 512
                        minimum: 1
                        type: integer
                      expert:
                        default: false
                        description: Spread whole experts over the data and tensor ranks.
                        type: boolean
                      prefillContext:
                        default: 1
                        description: Devices that share a long prompt. Multiplies the device count.
                        maximum: 512
                        minimum: 1
                        type: integer
                      decodeContext:
                        default: 1
                        description: Tensor ranks that share a request's KV cache. Takes no further devices.
                        maximum: 512
                        minimum: 1
                        type: integer
                    type: object
                    description: How one instance is spread over devices. Pods, ranks and ports all follow
                      from it.
                    default: {}
                  args:
                    description: Further vLLM flags, one word to an item, in any spelling that vLLM takes.
                    items:
                      maxLength: 32768
                      type: string
                    maxItems: 256
                    type: array
                  env:
                    description: Further environment variables.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                        value:
                          maxLength: 32768
                          type: string
                          description: 'Its value, taken literally: $(NAME) is not expanded.'
                        valueFrom:
                          type: object
                          description: A source for the value, as in a container's env.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                    maxItems: 256
                    type: array
                  podTemplate:
                    description: Pod metadata and spec, merged over the rendered pod. Its container is
                      named "engine".
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  connector:
                    default: P2P
                    description: 'How rows travel: P2P by HCCL send and receive, CAMP2P by AscendC kernels
                      on A3.'
                    enum:
                    - P2P
                    - CAMP2P
                    type: string
                  timeoutSeconds:
                    default: 120
                    description: How long a peer may be silent, or a step stall, before the instance fails.
                    maximum: 86400
                    minimum: 5
                    type: integer
                type: object
                description: 'Runs the FFN layers on devices of their own: one such group for each decode
                  instance.'
              kvTransfer:
                properties:
                  mode:
                    default: D2D
                    description: D2D pulls KV from device to device. D2H pulls it through decode's host
                      memory.
                    enum:
                    - D2D
                    - D2H
                    type: string
                  connector:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'One of vllm-ascend''s pull connectors. Default: MooncakeConnectorV2
                      from 0.35, else V1.'
                  extraConfig:
                    description: Further keys for the connector's kv_connector_extra_config.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: How the KV cache moves from prefill to decode. Needs prefill.
              kvPool:
                properties:
                  memoryGiPerDevice:
                    default: 8
                    description: The host memory, in GiB, that each device's worker gives to the pool.
                    maximum: 1024
                    minimum: 1
                    type: integer
                type: object
                description: Shares computed prefixes between instances, through a Mooncake store in their
                  host memory. Prefill holds it, or decode if there is no prefill.
              router:
                properties:
                  replicas:
                    default: 1
                    description: How many router pods run.
                    maximum: 256
                    minimum: 1
                    type: integer
                  podTemplate:
                    description: Pod metadata and spec, merged over the rendered pod. Its container is
                      named "router".
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  service:
                    properties:
                      type:
                        default: ClusterIP
                        description: The Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                      port:
                        default: 8000
                        description: The Service's port, which is named "http".
                        maximum: 65535
                        minimum: 1
                        type: integer
                      annotations:
                        description: Annotations for the Service.
                        maxProperties: 64
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                    description: The Service that clients use. It has the resource's name.
                    default: {}
                  apiKeySecret:
                    properties:
                      name:
                        description: A Secret in the service's namespace.
                        maxLength: 253
                        minLength: 1
                        type: string
                      key:
                        description: The key in that Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    - key
                    type: object
                    description: The keys that clients may send, one on each line, as a bearer token or
                      in x-api-key. A change takes effect with no restart.
                  allowAnonymous:
                    default: false
                    description: Let a router without apiKeySecret be reached from outside the cluster.
                    type: boolean
                  parentRefs:
                    description: Gateways of the Gateway API. With any, an HTTPRoute attaches the Service
                      to them.
                    items:
                      properties:
                        name:
                          description: A Gateway of the Gateway API.
                          maxLength: 253
                          minLength: 1
                          type: string
                        namespace:
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                          description: 'Default: this resource''s. Its listener must allow routes from
                            there.'
                        sectionName:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'One of its listeners. Default: all.'
                        port:
                          maximum: 65535
                          minimum: 1
                          type: integer
                          description: Only its listeners on this port.
                        group:
                          maxLength: 253
                          type: string
                          description: 'Default: gateway.networking.k8s.io.'
                        kind:
                          maxLength: 63
                          minLength: 1
                          type: string
                          description: 'Default: Gateway.'
                      required:
                      - name
                      type: object
                    maxItems: 32
                    type: array
                  hostnames:
                    description: 'The HTTPRoute''s host names. Default: all of its listeners''.'
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                  gateways:
                    description: AscendInferenceGateways of other namespaces that may use this service,
                      with a key of their own. Those of its own namespace always may.
                    items:
                      properties:
                        namespace:
                          description: The gateway's namespace.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        name:
                          description: An AscendInferenceGateway.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                      required:
                      - namespace
                      - name
                      type: object
                    maxItems: 64
                    type: array
                  limits:
                    properties:
                      maxRequests:
                        default: 2048
                        description: Requests that one router serves at once. Further ones wait for queueSeconds,
                          then get 429.
                        maximum: 1000000
                        minimum: 1
                        type: integer
                      maxBodyBytes:
                        default: 33554432
                        description: The size of one request body. A larger one gets 413.
                        maximum: 1073741824
                        minimum: 1
                        type: integer
                      maxBufferedBytes:
                        default: 268435456
                        description: The size of all request bodies that one router holds at once. At
                          least maxBodyBytes. The router can take twice as much memory.
                        maximum: 68719476736
                        minimum: 1
                        type: integer
                      queueSeconds:
                        default: 0
                        description: How long a request may wait, in order of arrival, for room in the
                          router or for a ready instance. 0 refuses it at once.
                        maximum: 3600
                        minimum: 0
                        type: integer
                      maxQueued:
                        default: 4096
                        description: Requests that may wait in one router. Further ones get 429.
                        maximum: 1000000
                        minimum: 1
                        type: integer
                      maxChoices:
                        default: 16384
                        description: 'Answers that one request may ask for: its prompts times n. More
                          get 400.'
                        maximum: 1000000
                        minimum: 1
                        type: integer
                      clientTimeoutSeconds:
                        default: 60
                        description: How long a client may take to send its request, or go without reading
                          its answer.
                        maximum: 86400
                        minimum: 1
                        type: integer
                      engineSilenceSeconds:
                        default: 900
                        description: How long a connected engine may be silent before its request goes
                          to another. 0 sets no limit. Keep it above timeouts.stallSeconds, so that a
                          stalled instance is restarted first.
                        maximum: 86400
                        minimum: 0
                        type: integer
                      attempts:
                        default: 3
                        description: Engine failures without output after which a request gets 502.
                        maximum: 100
                        minimum: 1
                        type: integer
                      maxMoves:
                        default: 2
                        description: How often a stream may move to another instance after its engine
                          failed in mid-answer.
                        maximum: 100
                        minimum: 0
                        type: integer
                      maxRecomputes:
                        default: 32
                        description: How often a request is resubmitted after decode ran out of KV cache
                          for it.
                        maximum: 10000
                        minimum: 0
                        type: integer
                      maxMediaBytes:
                        default: 67108864
                        description: The size of all media that one request names by URL. More gets 413.
                          Four thirds of it count toward maxBufferedBytes.
                        maximum: 1073741824
                        minimum: 1
                        type: integer
                      mediaSeconds:
                        default: 30
                        description: How long the router may take to fetch all of one request's media.
                        maximum: 3600
                        minimum: 1
                        type: integer
                    type: object
                    description: What one router accepts, and how long it waits.
                    default: {}
                type: object
                description: The OpenAI-compatible front of the service.
                default: {}
              rollout:
                properties:
                  maxSurge:
                    maximum: 256
                    minimum: 0
                    type: integer
                    description: 'Instances that a role may run above its replicas during a change. Default:
                      one if devices are free, and otherwise none. A role''s only instance has that default
                      at 0 too, and at 1 or more waits for free devices.'
                  maxUnavailable:
                    default: 1
                    description: Instances that a role may lack during a change or an eviction.
                    maximum: 256
                    minimum: 0
                    type: integer
                  paused:
                    default: false
                    description: Replace no instance for a change. Repair and scaling go on.
                    type: boolean
                  canary:
                    properties:
                      instances:
                        description: The new instances of each role. At least one old instance stays beside
                          them.
                        maximum: 256
                        minimum: 1
                        type: integer
                    required:
                    - instances
                    type: object
                    description: Stop each rollout at a few new instances, until this is removed.
                type: object
                description: How a change replaces instances.
                default: {}
              suspend:
                default: false
                description: Drain and stop every instance, freeing the devices.
                type: boolean
              runtime:
                properties:
                  image:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The engine image. Default: the chart''s for this accelerator, when the
                      model is accepted.'
                  release:
                    maxLength: 32
                    pattern: ^[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}(?:rc[0-9]+)?(?:\.post[0-9]+)?$
                    type: string
                    description: 'The vllm-ascend release in the image, such as 0.35.0rc1. Rules and flags
                      follow it. Without an image, it chooses that release''s. Default: the one in the
                      image''s tag, or else the project''s pin when the image is first accepted, with
                      a warning.'
                  modelRunner:
                    enum:
                    - V1
                    - V2
                    type: string
                    description: 'For releases before 0.35, which has only V2. Default: V2 on every role
                      with an ffn or the AscendC sampler, else vllm-ascend''s own.'
                  sampler:
                    default: Native
                    description: AscendC filters top-k and top-p with this project's kernel.
                    enum:
                    - Native
                    - AscendC
                    type: string
                type: object
                description: The engine's image and variants.
                default: {}
              timeouts:
                properties:
                  startupSeconds:
                    default: 7200
                    description: How long an instance may take to fetch and load its weights.
                    maximum: 86400
                    minimum: 10
                    type: integer
                  drainSeconds:
                    default: 300
                    description: How long a stopping instance may go on with the requests that it has.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  stallSeconds:
                    default: 600
                    description: How long an engine may hold requests without making a token. 0 turns
                      this check off.
                    maximum: 86400
                    minimum: 0
                    type: integer
                type: object
                description: The engine pods' deadlines. Changing one replaces the instances.
                default: {}
              repair:
                properties:
                  maxRestarts:
                    maximum: 10000
                    minimum: 0
                    type: integer
                    description: After this many restarts in a row, keep a failed instance's pods for
                      inspection.
                  placementSeconds:
                    default: 120
                    description: How long an instance may hold devices while its other pods find no node.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  unreadySeconds:
                    default: 60
                    description: How long a serving instance may be unready, as when its node is lost,
                      before it restarts.
                    maximum: 86400
                    minimum: 1
                    type: integer
                type: object
                description: When an instance is restarted.
                default: {}
              scaling:
                properties:
                  minPrefillPerDecode:
                    exclusiveMinimum: true
                    maximum: 256
                    type: number
                    description: The fewest prefill instances for each decode instance.
                    minimum: 0
                  maxPrefillPerDecode:
                    exclusiveMinimum: true
                    maximum: 256
                    type: number
                    description: The most prefill instances for each decode instance.
                    minimum: 0
                  targets:
                    properties:
                      firstTokenSeconds:
                        exclusiveMinimum: true
                        maximum: 3600
                        type: number
                        description: The time within which 99% of requests should get their first token.
                        minimum: 0
                      tokenSeconds:
                        exclusiveMinimum: true
                        maximum: 3600
                        type: number
                        description: The longest mean time between an answer's tokens.
                        minimum: 0
                    type: object
                    description: Latencies for autoscale to keep. Without them it keeps instances from
                      filling up.
                  idleSeconds:
                    maximum: 604800
                    minimum: 1
                    type: integer
                    description: 'After this long without a request, autoscaled roles go to their min.
                      Default: 900.'
                type: object
                description: Bounds that hold whatever an autoscaler asks for.
                default: {}
              topologyKey:
                maxLength: 253
                minLength: 1
                type: string
                description: A node label. All engine pods run on nodes that have one value of it.
              waive:
                description: Ids of rules to report as warnings. Only rules that rest on an estimate or
                  on the engine's version can be waived.
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 64
                type: array
            required:
            - accelerator
            - model
            - decode
            type: object
            description: What to serve, and how to spread it over Ascend NPUs.
            x-kubernetes-validations:
            - rule: '!has(self.prefill) || !has(self.prefill.autoscale) || !has(self.prefill.replicas)'
              fieldPath: .prefill.replicas
              message: 'autoscale sets the count: remove replicas, or autoscale'
            - rule: '!has(self.decode) || !has(self.decode.autoscale) || !has(self.decode.replicas)'
              fieldPath: .decode.replicas
              message: 'autoscale sets the count: remove replicas, or autoscale'
            - rule: '!self.decode.dbo.enabled || has(self.ffn)'
              fieldPath: .decode.dbo
              message: 'DBO overlaps attention with an FFN role: add spec.ffn, or turn DBO off'
            - rule: '!has(self.kvTransfer) || has(self.prefill)'
              fieldPath: .kvTransfer
              message: 'KV moves from a prefill role: add spec.prefill, or remove spec.kvTransfer'
            - rule: '!has(self.rollout.maxSurge) || self.rollout.maxSurge > 0 || self.rollout.maxUnavailable
                > 0'
              fieldPath: .rollout
              message: 'no instance could be replaced: raise maxSurge or maxUnavailable'
          status:
            description: What the operator found and did.
            properties:
              observedGeneration:
                description: The generation that the operator last looked at.
                type: integer
              conditions:
                description: 'Accepted: the spec can work. Ready: requests are served. Progressing: a
                  change is under way. RolledOut: the latest spec runs everywhere, and is ready.'
                items:
                  description: One aspect of a service's state, in Kubernetes' usual form.
                  properties:
                    type:
                      description: Accepted, Ready, Progressing, RolledOut, ModelCached, KvPoolReady or
                        EnginesGuarded.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    observedGeneration:
                      description: The generation that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              revision:
                type: string
                description: The ControllerRevision of the last accepted spec. A refused edit leaves it
                  in force.
              servedRevision:
                type: string
                description: The last revision that was rolled out and served. Instances come from it
                  while a later one is untried, held or has failed.
              trial:
                description: Set while a rollout has found no free devices, or its new instances fail.
                properties:
                  templates:
                    description: A hash of the pod templates that are being tried.
                    type: string
                  inPlace:
                    description: Roles whose new instance found no room beside the old ones, with their
                      replicas then.
                    type: object
                    additionalProperties:
                      type: integer
                  failures:
                    description: By role, why a new instance failed before any had served.
                    type: object
                    additionalProperties:
                      type: string
                  revertedAt:
                    type: integer
                    description: When the new instances gave way to servedRevision, in Unix seconds.
                type: object
              unacceptedSpec:
                type: string
                description: A hash of the latest spec without the fields that change no pod, while it
                  is not accepted.
              replicas:
                type: object
                description: The count last asked of each role, with which a deleted AscendInferenceRole
                  returns.
                additionalProperties:
                  type: integer
              controls:
                description: The last accepted values of the fields that change no pod.
                properties:
                  prefillReplicas:
                    type: integer
                    description: spec.prefill.replicas
                  decodeReplicas:
                    type: integer
                    description: spec.decode.replicas
                  routerReplicas:
                    description: spec.router.replicas
                    type: integer
                  autoscale:
                    type: object
                    description: spec.prefill.autoscale and spec.decode.autoscale, by role
                    additionalProperties:
                      properties:
                        min:
                          description: The fewest instances. With 0, the role sleeps while the service
                            is idle.
                          maximum: 256
                          minimum: 0
                          type: integer
                        max:
                          description: The most instances.
                          maximum: 256
                          minimum: 1
                          type: integer
                      required:
                      - max
                      type: object
                  suspend:
                    description: spec.suspend
                    type: boolean
                  rollout:
                    properties:
                      maxSurge:
                        maximum: 256
                        minimum: 0
                        type: integer
                        description: 'Instances that a role may run above its replicas during a change.
                          Default: one if devices are free, and otherwise none. A role''s only instance
                          has that default at 0 too, and at 1 or more waits for free devices.'
                      maxUnavailable:
                        description: Instances that a role may lack during a change or an eviction.
                        maximum: 256
                        minimum: 0
                        type: integer
                      paused:
                        description: Replace no instance for a change. Repair and scaling go on.
                        type: boolean
                      canary:
                        properties:
                          instances:
                            description: The new instances of each role. At least one old instance stays
                              beside them.
                            maximum: 256
                            minimum: 1
                            type: integer
                        required:
                        - instances
                        type: object
                        description: Stop each rollout at a few new instances, until this is removed.
                    type: object
                    description: spec.rollout
                  repair:
                    properties:
                      maxRestarts:
                        maximum: 10000
                        minimum: 0
                        type: integer
                        description: After this many restarts in a row, keep a failed instance's pods
                          for inspection.
                      placementSeconds:
                        description: How long an instance may hold devices while its other pods find no
                          node.
                        maximum: 86400
                        minimum: 1
                        type: integer
                      unreadySeconds:
                        description: How long a serving instance may be unready, as when its node is lost,
                          before it restarts.
                        maximum: 86400
                        minimum: 1
                        type: integer
                    type: object
                    description: spec.repair
                  scaling:
                    properties:
                      minPrefillPerDecode:
                        exclusiveMinimum: true
                        maximum: 256
                        type: number
                        description: The fewest prefill instances for each decode instance.
                        minimum: 0
                      maxPrefillPerDecode:
                        exclusiveMinimum: true
                        maximum: 256
                        type: number
                        description: The most prefill instances for each decode instance.
                        minimum: 0
                      targets:
                        properties:
                          firstTokenSeconds:
                            exclusiveMinimum: true
                            maximum: 3600
                            type: number
                            description: The time within which 99% of requests should get their first
                              token.
                            minimum: 0
                          tokenSeconds:
                            exclusiveMinimum: true
                            maximum: 3600
                            type: number
                            description: The longest mean time between an answer's tokens.
                            minimum: 0
                        type: object
                        description: Latencies for autoscale to keep. Without them it keeps instances
                          from filling up.
                      idleSeconds:
                        maximum: 604800
                        minimum: 1
                        type: integer
                        description: 'After this long without a request, autoscaled roles go to their
                          min. Default: 900.'
                    type: object
                    description: spec.scaling
                type: object
              url:
                type: string
                description: Where clients in the cluster reach the service.
              prefill:
                type: string
                description: Ready and wanted prefill instances.
              decode:
                type: string
                description: Ready and wanted decode instances.
              instances:
                description: Every instance, with the cause of its last failure.
                items:
                  description: One prefill replica, or one decode replica with its FFN pods.
                  properties:
                    role:
                      description: FFN pods belong to their decode instance.
                      enum:
                      - prefill
                      - decode
                      type: string
                    index:
                      description: The instance's number within its role.
                      type: integer
                    epoch:
                      description: Part of its pods' names. Every start takes a new one.
                      type: integer
                    revision:
                      description: The ControllerRevision that its pods come from.
                      type: string
                    phase:
                      description: 'Waiting: backing off. Unready: it was ready before. Restarting and
                        Draining: its pods are stopping, to return or for good. Failed: kept for inspection.'
                      enum:
                      - Waiting
                      - Starting
                      - Ready
                      - Unready
                      - Restarting
                      - Draining
                      - Failed
                      type: string
                    since:
                      description: When the phase began, in Unix seconds.
                      type: integer
                    complete:
                      description: All pods of this epoch have existed, so a missing one was lost.
                      type: boolean
                    message:
                      type: string
                      description: What keeps it from being ready.
                    reason:
                      type: string
                      description: The cause in message, as one word.
                    warning:
                      type: string
                      description: A fault of one of its devices that does not stop it.
                    hasServed:
                      type: boolean
                      description: It has been ready on this revision, so it comes back on it while a
                        rollout is stalled.
                    restarts:
                      description: How often it was restarted.
                      type: integer
                    failures:
                      description: Failures in a row, which set the back-off.
                      type: integer
                    delaySeconds:
                      description: The back-off before its next start.
                      type: integer
                    lastFailure:
                      type: string
                      description: The cause of the last restart.
                    lastFailureReason:
                      type: string
                      description: The cause in lastFailure, as one word.
                    avoidedNodes:
                      items:
                        description: A node on which an instance has just failed, for a cause that lies
                          with the node.
                        properties:
                          name:
                            description: The node's name.
                            type: string
                          required:
                            description: Never run there while the fault lasts. Otherwise another node
                              is only preferred.
                            type: boolean
                        required:
                        - name
                        type: object
                      type: array
                      description: Nodes that its next pods keep off.
                  required:
                  - role
                  - index
                  - epoch
                  - revision
                  type: object
                type: array
              downloads:
                items:
                  description: 'The filling of the model cache: once for a claim, or once for each node.'
                  properties:
                    key:
                      description: A hash of what is downloaded, and where to.
                      type: string
                    node:
                      type: string
                      description: The node, if the cache is a host path.
                    attempt:
                      description: Part of its pod's name.
                      type: integer
                    phase:
                      description: 'Failed: it is tried again, and goes on from the files that it has.'
                      enum:
                      - Pending
                      - Downloading
                      - Failed
                      - Complete
                      type: string
                    since:
                      description: When the phase began, in Unix seconds.
                      type: integer
                    bytesDone:
                      description: Bytes in the cache.
                      type: integer
                    bytesTotal:
                      description: Bytes of all files, once the hub has listed them.
                      type: integer
                    message:
                      type: string
                      description: Why it failed.
                  required:
                  - key
                  type: object
                type: array
                description: With a model cache, how far it is filled.
              autoscaling:
                description: With autoscale, the figures behind the counts.
                properties:
                  load:
                    type: string
                    description: The traffic that was measured.
                  capacity:
                    type: string
                    description: What one instance has been seen to do.
                  nextStep:
                    type: string
                    description: What each role will do if the traffic stays as it is.
                  startSeconds:
                    type: object
                    description: By role, how long its last start took.
                    additionalProperties:
                      type: integer
                  headroom:
                    type: number
                    description: The room that is kept for bursts, as a multiple of the forecast.
                type: object
              lastEpoch:
                description: The highest epoch given out.
                type: integer
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
          message: 'metadata.name also names a Service: use at most 63 lower-case letters, digits and
            hyphens, starting with a letter'
