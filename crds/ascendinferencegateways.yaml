# Generated from the API types by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ascendinferencegateways.ascend-inference.dev
spec:
  group: ascend-inference.dev
  scope: Namespaced
  names:
    kind: AscendInferenceGateway
    plural: ascendinferencegateways
    singular: ascendinferencegateway
    shortNames:
    - aig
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
    - name: Pods
      type: string
      jsonPath: .status.pods
    - name: Models
      type: string
      jsonPath: .status.conditions[?(@.type=="ModelsResolved")].reason
    - name: Rollout
      type: string
      jsonPath: .status.conditions[?(@.type=="RolledOut")].reason
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        required:
        - spec
        description: One address for many AscendInferenceServices and many tenants.
        properties:
          spec:
            properties:
              replicas:
                default: 1
                description: How many gateway pods run.
                maximum: 256
                minimum: 1
                type: integer
              models:
                description: 'Default: every service of the namespace, under its served name and its adapters''
                  names.'
                items:
                  properties:
                    name:
                      description: The model name that clients ask for.
                      maxLength: 253
                      minLength: 1
                      type: string
                    services:
                      description: The services that share its requests.
                      items:
                        properties:
                          name:
                            description: An AscendInferenceService.
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                            type: string
                          namespace:
                            maxLength: 63
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                            type: string
                            description: 'Default: the gateway''s. A service of another must name the
                              gateway in router.gateways.'
                          adapter:
                            maxLength: 253
                            minLength: 1
                            type: string
                            description: 'One of its model.adapters. Default: the one that has the model''s
                              name, or else none.'
                          weight:
                            default: 1
                            description: Its share of the model's conversations. With 0 it gets none.
                            maximum: 1000000
                            minimum: 0
                            type: integer
                        required:
                        - name
                        type: object
                      maxItems: 16
                      minItems: 1
                      type: array
                  required:
                  - name
                  - services
                  type: object
                maxItems: 1024
                type: array
              tenants:
                description: Who may call. With none, callers need no key, and services that have keys
                  are left out.
                items:
                  properties:
                    name:
                      description: Its name in metrics and the access log.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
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
                      description: Its keys, one on each line. Many tenants can share a Secret, each with
                        its own entry.
                    models:
                      items:
                        maxLength: 253
                        minLength: 1
                        type: string
                      maxItems: 1024
                      type: array
                      description: 'The models that it may use. Default: all.'
                    limits:
                      properties:
                        requestsPerMinute:
                          maximum: 1000000000
                          minimum: 1
                          type: integer
                          description: Requests in any minute.
                        tokensPerMinute:
                          maximum: 2000000000
                          minimum: 1
                          type: integer
                          description: Prompt and completion tokens in any minute, with what running requests
                            have reserved.
                        concurrentRequests:
                          maximum: 1000000
                          minimum: 1
                          type: integer
                          description: Requests that run or wait at once.
                      type: object
                      description: 'What it may use of all its models together. Default: no limit.'
                      default: {}
                    weight:
                      default: 1
                      description: Its share of a full service, against the other tenants that wait.
                      maximum: 1000000
                      minimum: 1
                      type: integer
                    cacheGroup:
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                      description: 'Tenants of one group share cached prefixes, and so can tell each other''s
                        prompts. Default: it shares with none.'
                  required:
                  - name
                  - apiKeySecret
                  type: object
                maxItems: 2048
                type: array
              counters:
                properties:
                  address:
                    description: A Valkey or Redis server, as host:port.
                    maxLength: 260
                    minLength: 1
                    type: string
                  passwordSecret:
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
                    description: Its password, which a pod reads when it starts.
                required:
                - address
                type: object
                description: Where replicas count together. Without it, each admits its share of every
                  limit.
              limits:
                properties:
                  maxBodyBytes:
                    default: 33554432
                    description: The size of one request body. A larger one gets 413.
                    maximum: 1073741824
                    minimum: 1
                    type: integer
                  maxBufferedBytes:
                    default: 536870912
                    description: The size of all requests and unstreamed answers that one pod holds at
                      once. A request counts as at least 32 KiB. A tenant gets at most half of what the
                      others leave, and then 429.
                    maximum: 68719476736
                    minimum: 65536
                    type: integer
                  queueSeconds:
                    default: 60
                    description: How long a tenant's request may wait for a full service, before it gets
                      429.
                    maximum: 3600
                    minimum: 0
                    type: integer
                type: object
                description: What one pod accepts, and how long it waits.
                default: {}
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
                      description: 'Default: this resource''s. Its listener must allow routes from there.'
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
              allowAnonymous:
                default: false
                description: Let a gateway without tenants be reached from outside the cluster.
                type: boolean
              drainSeconds:
                default: 300
                description: How long a stopping pod may go on with the requests that it has.
                maximum: 86400
                minimum: 0
                type: integer
              podTemplate:
                description: Pod metadata and spec, merged over the rendered pod. Its container is named
                  "gateway".
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            description: Which models it serves, and to whom.
          status:
            description: What the operator found and did.
            properties:
              observedGeneration:
                description: The generation that the operator last looked at.
                type: integer
              conditions:
                description: 'Accepted: the spec can work. Ready: a pod takes requests. RolledOut: all
                  pods are of the latest spec, and ready. ModelsResolved: no service is left out. Routed:
                  its HTTPRoute works.'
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
              url:
                type: string
                description: Where clients in the cluster reach the gateway.
              pods:
                type: string
                description: Ready and wanted pods.
              models:
                description: Every model, with the state of its services.
                items:
                  description: A name that clients can ask for.
                  properties:
                    name:
                      description: The model's name.
                      type: string
                    services:
                      description: The services that serve it, or should.
                      items:
                        description: One service's part in a model.
                        properties:
                          service:
                            description: Its namespace and name.
                            type: string
                          weight:
                            description: Its share of the model's conversations.
                            type: integer
                          state:
                            description: 'Ready or NotReady. Or why it is left out: Missing, NotAllowed,
                              NeedsTenants or NameTaken.'
                            type: string
                          message:
                            type: string
                            description: What to do about a service that is left out.
                        required:
                        - service
                        - state
                        type: object
                      type: array
                  required:
                  - name
                  type: object
                type: array
              publicKeys:
                description: By these, routers know the gateway. The last is in force; another is being
                  replaced.
                items:
                  type: string
                type: array
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
          message: 'metadata.name also names a Service: use at most 63 lower-case letters, digits and
            hyphens, starting with a letter'
