# One image for every node. From the repository's root:
#   docker build -f deploy/Dockerfile -t YOUR_REGISTRY/qfleet:YOUR_TAG .
# torch's wheel brings CUDA, so a GPU host needs only its driver and the container toolkit.
FROM python:3.14-slim

# KubeRay's health probes call wget, and `kubectl cp` calls tar, which is there already.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=target=/source pip install --no-cache-dir -c /source/constraints.txt /source
COPY deploy/train-or-resume.sh deploy/kuberay-head.sh /usr/local/bin/

RUN useradd --create-home --uid 1000 qfleet && install -d -o qfleet /runs
USER 1000
WORKDIR /home/qfleet

# GKE mounts the GPU's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
# `ray job stop` would otherwise kill the run 3 seconds after its SIGTERM.
ENV RAY_JOB_STOP_WAIT_TIME_S=120
# The token itself comes at run time, in RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# Mount a volume here, and give --out /runs/NAME.
VOLUME /runs
CMD ["qfleet", "--help"]
