# The server and both trainers on one GPU, which holds the one copy. Needs the NVIDIA Container Toolkit.
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up

x-gpu: &gpu
  image: batchwell:gpu
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["${GPU:-0}"]
            capabilities: [gpu]

services:
  server:
    <<: *gpu
    build:
      args:
        VARIANT: gpu
    environment:
      BATCHWELL_DEVICE: cuda:0
  trainer-a: *gpu
  trainer-b: *gpu
