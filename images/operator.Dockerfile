# The operator, the routers, the model inspection, and the init container for stock engine images.
ARG BASE_REPOSITORY=python
ARG BASE_TAG=3.12-slim-bookworm
FROM ${BASE_REPOSITORY}:${BASE_TAG}

ARG PIP_INDEX_URL
COPY requirements/operator.txt /opt/recipe/operator.txt
RUN python3 -m pip install --no-cache-dir --require-hashes --no-deps --only-binary :all: \
    -r /opt/recipe/operator.txt

COPY operator/ascend_operator /opt/ascend-inference/ascend_operator
COPY runtime/ascend_runtime /opt/ascend-inference/ascend_runtime
# Pods have a read-only root, so they could not cache bytecode. kopf asks for its user's name.
RUN chmod -R a+rX /opt/ascend-inference \
    && python3 -m compileall -q /opt/ascend-inference \
    && echo "ascend:x:65532:65532::/nonexistent:/usr/sbin/nologin" >> /etc/passwd

ENV PYTHONPATH=/opt/ascend-inference PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["python3", "-m", "ascend_operator.controller"]
