"""Has schemathesis check a real sidecar against docs/openapi.yaml: `make test-openapi`."""

import asyncio
import subprocess
import sys
import tempfile

from kvhaul import Client
from tests.programs import require_private_network
from tests.support import PROGRAM, ROOT

CACHE = {"model": "m", "dtype": "uint8", "layers": 1, "kv_heads": 1, "head_size": 8, "blocks": 4096}
# Whether a body that fits the schema is accepted also depends on the cache and on what is live.
CHECKS = ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]
# After a drain or an attach, most calls are refused before their bodies are read. So those come last.
ROUNDS = (["--exclude-path-regex", "drain|attach"], ["--include-path-regex", "drain|attach"])


async def pipe(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()


async def check(socket, incarnation, folder):
    async def relay(reader, writer):
        answers, calls = await asyncio.open_unix_connection(socket)
        await asyncio.gather(pipe(reader, calls), pipe(answers, writer), return_exceptions=True)

    with open(f"{folder}/schemathesis.toml", "w") as config:
        config.write('[parameters]\n"query.wait_ms" = 0\n')
    async with await asyncio.start_server(relay, "127.0.0.1", 8000):
        command = [
            "schemathesis",
            "run",
            ROOT / "docs/openapi.yaml",
            "--url",
            "http://127.0.0.1:8000",
            *CHECKS,
        ]
        command += ["--header", f"Kvhaul-Incarnation: {incarnation}", *sys.argv[1:]]
        runs = [await asyncio.to_thread(subprocess.call, [*command, *part], cwd=folder) for part in ROUNDS]
    return max(runs)


if __name__ == "__main__":
    require_private_network()  # The sidecar dials the addresses in generated tickets.
    with tempfile.TemporaryDirectory() as folder:
        config = {"socket": f"{folder}/api", "cache": CACHE, "timeouts": {"start": "60s", "stall": "60s"}}
        with Client.start(config, program=PROGRAM, timeout=60) as client:
            arena = client.arena()
            failed = asyncio.run(check(config["socket"], arena.incarnation, folder))
            assert client.arena() is arena, "the sidecar has died"
    sys.exit(failed)
