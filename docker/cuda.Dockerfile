# `train` on CUDA, with Transformer Engine for `train.transformer_engine=true`. This file has never been built.
#   docker build -f docker/cuda.Dockerfile -t nemo-mwpo:cuda .
# The image's CUDA must have the major version that torch is built for.
FROM nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04

RUN apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
COPY docker/cuda.txt /opt/pins.txt
RUN pip install --constraint /opt/pins.txt torch ninja packaging setuptools wheel
# Transformer Engine's bindings are compiled against the torch that is there.
RUN pip install --no-build-isolation --constraint /opt/pins.txt "transformer-engine[core-cu13,pytorch]"

COPY . /opt/nemo-mwpo
RUN pip install --constraint /opt/pins.txt "/opt/nemo-mwpo[nf4,recurrent,s3,mlflow]"
