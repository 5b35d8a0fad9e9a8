#!/bin/sh
# Moves two blocks between two sidecars. It needs curl and jq, and `make build` first.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
kvhaul=${KVHAUL:-$here/../../bin/kvhaul}
work=$(mktemp -d)
cd "$work"

"$kvhaul" serve --config "$here/prefill.yaml" 2>prefill.log & prefill=$!
"$kvhaul" serve --config "$here/decode.yaml" 2>decode.log & decode=$!
trap 'kill $prefill $decode 2>/dev/null || :; wait; rm -r "$work"' EXIT
trap 'exit 1' INT TERM
until [ -S prefill.sock ] && [ -S decode.sock ]; do
	kill -0 $prefill && kill -0 $decode || { cat ./*.log >&2; exit 1; }
	sleep 0.1
done

# call SIDECAR PATH [CURL OPTION...]
# An engine must keep the incarnation that came with its arena. This asks anew only to be short.
call() {
	socket=$1.sock url=http://kvhaul$2
	shift 2
	incarnation=$(curl -fsS --unix-socket "$socket" http://kvhaul/v1/status | jq -r .incarnation)
	curl -fsS --unix-socket "$socket" -H "Kvhaul-Incarnation: $incarnation" "$@" "$url"
}

# An engine gets the arena's descriptor from SOCKET.arena. A shell cannot, so this looks in /proc.
arena() { find "/proc/$1/fd" -lname '*kvhaul-arena*' 2>/dev/null | head -n 1; }

echo "Prefill fills blocks 0 and 1, and offers their 32 tokens:"
head -c 8192 /dev/urandom >tokens
dd if=tokens of="$(arena $prefill)" conv=notrunc status=none
ticket=$(call prefill /v1/offers -d '{"id": "r1", "blocks": [0, 1], "tokens": 32}' | jq -ce .ticket)
echo "$ticket"

echo "Decode pulls them into blocks 4 and 5, and each side gets an event:"
call decode /v1/pulls -d '{"id": "r1", "tickets": ['"$ticket"'], "blocks": [4, 5]}'
for sidecar in decode prefill; do
	call $sidecar '/v1/events?wait_ms=30000'
	call $sidecar '/v1/events?after=1' >/dev/null # acknowledges it
done

dd if="$(arena $decode)" bs=4096 skip=4 count=2 status=none | cmp - tokens
echo "The bytes match."
