# One image for the head and the workers. Build it from distrain's folder:
#
#   docker build -f cluster/Dockerfile -t REGISTRY/distrain:0.1 .
#   docker push REGISTRY/distrain:0.1
#
# torch's wheel brings CUDA's libraries, so a host needs only NVIDIA's driver and container toolkit. The default wheel
# is for CUDA 13, which needs driver 580 or newer. For an older one, add --build-arg TORCH_INDEX=URL, with the index
# that pytorch.org gives for a CUDA 12 build.
FROM python:3.11-slim

# KubeRay's probes call wget, Ray's launcher copies files with rsync, and torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

COPY pyproject.toml README.md /opt/distrain/
COPY distrain /opt/distrain/distrain
COPY examples /opt/distrain/examples
# boto3 is for the autoscaler of aws.yaml. Add what your tasks import here.
RUN pip install --no-cache-dir "/opt/distrain[jobs]" boto3

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV RAY_AUTH_MODE=token
