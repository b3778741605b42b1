# From the repository's root:
#   docker build -f k8s/Dockerfile --target cpu  -t kvrelay:0.1.0      .
#   docker build -f k8s/Dockerfile --target cuda -t kvrelay:0.1.0-cuda .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
# It only lends its compiler, which must be of the same CUDA as torch's build below.
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu22.04

FROM ${PYTHON_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
RUN python -m venv /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt ./

FROM build AS build-cpu
# PyPI's torch brings several GB of CUDA libraries.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt --index-url "$TORCH_INDEX_URL" torch
COPY . ./
RUN pip install -c constraints.txt .
# An install that cannot compile the kernels still succeeds, and an image must not.
RUN python -P -c "import common.engine.ops._native"

FROM ${CUDA_IMAGE} AS toolkit

FROM build AS build-cuda
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cu130
RUN pip install -c constraints.txt --index-url "$TORCH_INDEX_URL" torch
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
# flash-attn compiles for long, so it comes before the source. Each job takes several GB.
ARG MAX_JOBS=4
RUN pip install ninja numpy packaging psutil setuptools wheel
RUN pip install -c constraints.txt --no-build-isolation "flash-attn>=2.8.3,<2.8.4"
COPY . ./
RUN pip install -c constraints.txt ".[cuda]"
RUN python -P -c "import common.engine.ops._native, flash_attn"

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --create-home kvrelay
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH PYTHONUNBUFFERED=1
EXPOSE 8000 50051
ENTRYPOINT ["kvrelay"]
CMD ["serve", "--host", "0.0.0.0"]

# The driver comes from the node, through NVIDIA's container runtime or, as on GKE, in a folder.
FROM runtime AS cuda
# Triton builds a small C module to launch each kernel.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
USER 10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/kvrelay /opt/kvrelay

FROM runtime AS cpu
COPY --from=build-cpu /opt/kvrelay /opt/kvrelay
