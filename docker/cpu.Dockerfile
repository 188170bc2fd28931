# docker build -f docker/cpu.Dockerfile -t fsdp-trainer:cpu .
# Run it with --shm-size=8g: data loader workers need more than a container's 64 MB.
FROM python:3.11.9-slim-bookworm

# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /opt/fsdp-trainer
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0 \
    && pip install --no-cache-dir '/opt/fsdp-trainer[datasets,gcs,s3,video]'

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "trainer"]
