#!/bin/sh
# Makes each node's key in its own volume, and writes the peer ids to .env. It keeps existing keys.
set -eu
cd "$(dirname "$0")"

# compose.yaml refuses to load without them.
export RELAY_ID=unknown ACME_ID=unknown GLOBEX_ID=unknown

peer_id() {
    docker compose run --rm --no-TTY "$1" id --key-file /var/lib/slotmesh/node.key
}

docker compose build relay
relay=$(peer_id relay)
acme=$(peer_id acme)
globex=$(peer_id globex)
printf 'RELAY_ID=%s\nACME_ID=%s\nGLOBEX_ID=%s\n' "$relay" "$acme" "$globex" >.env
