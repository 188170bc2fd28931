# docker build -f docker/cuda.Dockerfile -t fsdp-trainer:cuda .
# PyPI's torch brings its own CUDA and NCCL, so the host needs only the driver and the NVIDIA container toolkit.
# Run it with --gpus=all --shm-size=8g: data loader workers and NCCL need more than a container's 64 MB.
FROM python:3.11.9-slim-bookworm

# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /opt/fsdp-trainer
RUN pip install --no-cache-dir torch==2.13.0 '/opt/fsdp-trainer[datasets,gcs,s3,video]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "trainer"]
