# docker build -f docker/tpu.Dockerfile -t fsdp-trainer:tpu .
# Run it on a TPU VM with --privileged --network=host --shm-size=8g.
FROM python:3.11.9-slim-bookworm

COPY . /opt/fsdp-trainer
RUN pip install --no-cache-dir '/opt/fsdp-trainer[tpu,datasets,gcs,s3,video]'
ENV PJRT_DEVICE=TPU

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENTRYPOINT ["python", "-m", "trainer"]
