"""An engine of the upgrade test, written against the first release's client alone.

It starts a sidecar with the config and program given, and answers each line of JSON with another.
"""

import json
import sys

from kvhaul import Client

TOKENS, BLOCK_BYTES = 16, 2 * 16 * 64


def wait(client, id):
    events = []
    while not events:
        events = [event for event in client.events(60) or sys.exit("no event came") if event.id == id]
    return events[0]


def serve(client):
    print(json.dumps(client.status()["address"]), flush=True)
    for order in map(json.loads, sys.stdin):
        arena, id = client.arena(), order["id"]
        if "text" in order:
            arena.buffer[:BLOCK_BYTES] = order["text"].encode().ljust(BLOCK_BYTES)
            answer = client.offer(id, arena, [0], TOKENS)
        elif "ticket" in order:
            client.pull(id, [order["ticket"]], arena, [1])
            event = wait(client, id)
            text = bytes(arena.buffer[BLOCK_BYTES:][:BLOCK_BYTES]).decode().strip()
            answer = [event.code, event.transport, text]
        else:
            answer = wait(client, id).code
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    with Client.start(json.loads(sys.argv[1]), program=sys.argv[2], timeout=60) as started:
        serve(started)
