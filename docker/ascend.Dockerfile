# `train` on Ascend 910B. This file has never been built.
#   docker build -f docker/ascend.Dockerfile -t nemo-mwpo:ascend .
FROM quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12

ENV PIP_NO_CACHE_DIR=1 HCCL_CONNECT_TIMEOUT=1800
COPY docker/ascend.txt /opt/pins.txt
# torch-npu wants the CPU build of its own release of torch.
RUN pip install --constraint /opt/pins.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch

COPY . /opt/nemo-mwpo
RUN pip install --constraint /opt/pins.txt torch-npu "/opt/nemo-mwpo[ascend,s3,mlflow]"
