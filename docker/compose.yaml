# A server and two trainers that share its one copy of the data:
#   export BATCHWELL_TOKEN=$(openssl rand -hex 32)
#   DATA=/path/to/folder SOURCES=train.h5 docker compose -f docker/compose.yaml up
name: batchwell

x-token: &token
  BATCHWELL_TOKEN: ${BATCHWELL_TOKEN:?make one with openssl rand -hex 32}

x-confined: &confined
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

# Put your own image and command here. The folder and the variables are all that a trainer needs.
x-trainer: &trainer
  <<: *confined
  image: batchwell
  pull_policy: never
  init: true
  healthcheck: {disable: true}  # the image's is for a server
  entrypoint: [python, /opt/batchwell/share/trainer.py]
  environment:
    <<: *token
    BATCHWELL_ADDRESS: server:50051
  volumes:
    - sockets:/run/batchwell:ro
  depends_on: [server]

services:
  server:
    <<: *confined
    image: batchwell
    build:
      context: ..
      dockerfile: docker/Dockerfile
    restart: on-failure
    environment:
      <<: *token
      BATCHWELL_SOURCES: ${SOURCES:?name what to serve, relative to DATA}
    ports:
      - 127.0.0.1:50051:50051
    volumes:
      - ${DATA:?name the absolute path of the folder with your data}:/data:ro
      - sockets:/run/batchwell
      - cache:/var/cache/batchwell

  trainer-a:
    <<: *trainer
    command: [--seed, "1"]

  trainer-b:
    <<: *trainer
    command: [--seed, "2", --batch-size, "64"]

volumes:
  sockets:
  cache:
