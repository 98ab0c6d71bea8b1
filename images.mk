# Building and pushing the images; docs/images.md explains the variables.
REGISTRY ?=
CHIPS ?= a2 a3 a5 310p
PLATFORMS ?= linux/amd64,linux/arm64
# Routers and inspections can land on any node, whatever the NPU servers are.
OPERATOR_PLATFORMS ?= linux/amd64,linux/arm64
OPERATORS ?= yes
DOCKER ?= docker
SOC_a2 ?= ascend910b1
SOC_a3 ?= ascend910_9391
SOC_a5 ?= ascend950dt_9582
SOC_310p ?= ascend310p1

VERSION := $(shell sed -n 's/^VERSION: .*"\(.*\)"/\1/p' runtime/ascend_runtime/pins.py)
ENGINE_RELEASE := $(shell sed -n 's/^VLLM_ASCEND: .*"\(.*\)"/\1/p' runtime/ascend_runtime/pins.py)
PREFIX = $(if $(REGISTRY),$(REGISTRY:/=)/)
# Huawei's registry, SWR, takes neither attestations nor OCI media types.
BUILD = bash images/push-once.sh $(DOCKER) --provenance=false --sbom=false \
	--output=type=image,push=true,oci-mediatypes=false
UNKNOWN_CHIPS = $(filter-out a2 a3 a5 310p,$(CHIPS))

.PHONY: images image-list image-operator known-chips registry lint-images

images: known-chips image-operator $(CHIPS:%=image-runtime-%)

image-list: known-chips
	@printf '$(PREFIX)%s\n' ascend-operator:$(VERSION) $(CHIPS:%=ascend-runtime:$(VERSION)-%)

image-operator: registry
	$(BUILD) --file=images/operator.Dockerfile --tag=$(PREFIX)ascend-operator:$(VERSION) \
		--platform=$(OPERATOR_PLATFORMS) $(if $(PIP_INDEX),--build-arg=PIP_INDEX_URL=$(PIP_INDEX)) \
		$(if $(PYTHON_BASE),--build-arg=BASE_REPOSITORY=$(PYTHON_BASE)) .

# Upstream's tag for A2 has no suffix.
image-runtime-%: registry
	$(BUILD) --file=images/runtime.Dockerfile --tag=$(PREFIX)ascend-runtime:$(VERSION)-$* \
		--platform=$(PLATFORMS) --build-arg=BASE_TAG=v$(ENGINE_RELEASE)$(filter-out -a2,-$*) \
		--build-arg=SOC=$(SOC_$*) --build-arg=OPERATORS=$(OPERATORS) \
		$(if $(ENGINE_BASE),--build-arg=BASE_REPOSITORY=$(ENGINE_BASE)) .

known-chips:
	@$(if $(UNKNOWN_CHIPS),$(error CHIPS has $(UNKNOWN_CHIPS). Choose from: a2 a3 a5 310p),:)

registry:
	@$(if $(REGISTRY),:,$(error Say where to push: make images REGISTRY=my-registry.example/ascend))

lint: lint-images
lint-images: $(INSTALLED)
	$(BIN)/hadolint images/*.Dockerfile
