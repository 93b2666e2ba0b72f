# Two partners that share no network, and a relay that both can reach.
# Run ./identities.sh once, then `docker compose up`. docs/deploy.md has more.

name: slotmesh

x-node: &node
  image: slotmesh
  build:
    context: ../..
    dockerfile: deploy/docker/Dockerfile
  command: [run, --config, /etc/slotmesh/slotmesh.toml]
  environment:
    RELAY_ID: ${RELAY_ID:?run ./identities.sh first}
    ACME_ID: ${ACME_ID:?run ./identities.sh first}
    GLOBEX_ID: ${GLOBEX_ID:?run ./identities.sh first}
  restart: unless-stopped
  # Docker's default of 10 s would cut the drain short.
  stop_grace_period: 40s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  relay:
    <<: *node
    networks: [acme, globex]
    volumes:
      - relay:/var/lib/slotmesh
      - ./relay.toml:/etc/slotmesh/slotmesh.toml:ro

  acme:
    <<: *node
    networks: [acme]
    volumes:
      - acme:/var/lib/slotmesh
      - ./acme.toml:/etc/slotmesh/slotmesh.toml:ro

  globex:
    <<: *node
    networks: [globex]
    ports: ["127.0.0.1:7448:7448"]
    volumes:
      - globex:/var/lib/slotmesh
      - ./globex.toml:/etc/slotmesh/slotmesh.toml:ro

networks:
  acme:
  globex:

volumes:
  relay:
  acme:
  globex:
