# docker build -f docker/cpu.Dockerfile -t fsdp-trainer:cpu .
FROM python:3.11.9-slim-bookworm

# torch.compile needs a compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /opt/fsdp-trainer
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0 && pip install --no-cache-dir '/opt/fsdp-trainer[datasets]'

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "trainer"]
