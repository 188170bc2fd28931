# docker build -f docker/cuda.Dockerfile -t fsdp-trainer:cuda .
# PyPI's torch brings its own CUDA and NCCL, so the host needs only the driver and the NVIDIA container toolkit.
FROM python:3.11.9-slim-bookworm

# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /opt/fsdp-trainer
RUN pip install --no-cache-dir torch==2.13.0 '/opt/fsdp-trainer[datasets]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "trainer"]
