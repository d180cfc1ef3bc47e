# An engine's own image with the plugin added:
#   docker build -t vllm-fp4 .
#   docker build -t sglang-fp4 --build-arg IMAGE=lmsysorg/sglang:v0.5.23 .
ARG VLLM_VERSION=0.36.0
ARG IMAGE=vllm/vllm-openai:v${VLLM_VERSION}
FROM ${IMAGE}

COPY pyproject.toml README.md LICENSE /tmp/fp4-backend/
COPY configs /tmp/fp4-backend/configs
COPY fp4_backend /tmp/fp4-backend/fp4_backend
RUN python3 -m pip install --no-cache-dir /tmp/fp4-backend && rm -r /tmp/fp4-backend
