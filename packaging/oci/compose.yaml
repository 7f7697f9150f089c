# One model, split over two nodes. docs/deployment.md says how to make the two secrets.
name: stagemesh

x-node: &node
  image: localhost/stagemesh:${STAGEMESH_BACKEND:-cpu}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  stop_grace_period: 1h # a node finishes its answers first, and gives up on stalled ones by itself
  healthcheck: # Podman does not read the image's own, and would give a lone word to a shell
    test: [CMD, python3, /opt/stagemesh/bin/mesh-health]
    interval: 10s
    start_period: 30s

services:
  head:
    <<: *node
    command: >-
      serve --name head --join-file /run/secrets/token --api-key-file /run/secrets/api-keys
      --split --model ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    ports: ["127.0.0.1:9337:9337"]
    secrets: [token, api-keys]
    volumes: [head-state:/var/lib/stagemesh, head-models:/var/cache/stagemesh]
  worker:
    <<: *node
    command: serve --name worker --join-file /run/secrets/token --peer head:9338 --host 127.0.0.1
    secrets: [token]
    volumes: [worker-state:/var/lib/stagemesh, worker-models:/var/cache/stagemesh]

secrets:
  token: { file: ./secrets/token }
  api-keys: { file: ./secrets/api-keys }

volumes:
  head-state:
  head-models:
  worker-state:
  worker-models:
