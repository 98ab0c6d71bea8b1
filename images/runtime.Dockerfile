# The engine for one chip. `make images` gives BASE_TAG and SOC.
ARG BASE_REPOSITORY=quay.io/ascend/vllm-ascend
ARG BASE_TAG
FROM ${BASE_REPOSITORY}:${BASE_TAG}

# Not named SOC_VERSION, because the base's variable of that name would override the argument.
ARG SOC
ARG OPERATORS=yes
ENV AIS_OPS_DIR=/opt/ais-ops

COPY runtime/ascend_runtime /opt/ascend-inference/ascend_runtime
COPY images/install-runtime.sh /opt/recipe/
RUN bash /opt/recipe/install-runtime.sh /opt/ascend-inference "${SOC}" "${OPERATORS}"

# The base preloads jemalloc only in a login shell. The launcher sets up CANN itself.
ENV SOC_VERSION=${SOC} LD_PRELOAD=libjemalloc.so.2
# vLLM would otherwise report its use over the internet.
ENV VLLM_NO_USAGE_STATS=1
ENTRYPOINT ["python3", "-m", "ascend_runtime.launch", "--exec"]
CMD ["bash"]
