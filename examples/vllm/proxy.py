"""A small router for one prefill server and one decode server.

It speaks the exchange that routers use for vLLM's NixlConnector, and knows nothing of kvhaul.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TIMEOUT_SECONDS = 600


class Router(BaseHTTPRequestHandler):
    prefill_server: str
    decode_server: str

    def do_POST(self) -> None:
        if self.path not in ("/v1/completions", "/v1/chat/completions"):
            return self.send_error(404)
        try:
            request = dict(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (TypeError, ValueError):
            return self.send_error(400, "the body must be a JSON object")
        request["kv_transfer_params"] = self.prefill(request)
        self.decode(request)

    def prefill(self, request: dict[str, Any]) -> object:
        """Returns what the decode server needs to fetch the prompt's KV, or None to have it compute that."""
        first_token_only = {"max_tokens": 1, "min_tokens": 0, "n": 1, "stream": False, "stream_options": None}
        body = {**request, **first_token_only, "kv_transfer_params": {"do_remote_decode": True}}
        body.pop("max_completion_tokens", None)
        try:
            with self.post(self.prefill_server, body) as response:
                return json.load(response).get("kv_transfer_params")
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.log_error("going without the prefill server: %s", error)
            return None

    def decode(self, request: dict[str, Any]) -> None:
        answered = False
        try:
            with self.post(self.decode_server, request) as response:
                answered = True
                self.send_response(response.status)
                self.send_header("Content-Type", response.getheader("Content-Type", "text/plain"))
                self.end_headers()
                while chunk := response.read1():
                    self.wfile.write(chunk)
        except (OSError, http.client.HTTPException) as error:
            if not answered:
                self.send_error(502, explain=f"the decode server: {error}")

    @contextlib.contextmanager
    def post(self, server: str, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        """Closes the connection on the way out, which makes vLLM abort a request that is still running."""
        headers = {"Content-Type": "application/json", "Authorization": self.headers.get("Authorization", "")}
        with contextlib.closing(http.client.HTTPConnection(server, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request("POST", self.path, json.dumps(body), headers)
            yield connection.getresponse()


def wait_for(server: str) -> None:
    for _ in range(3600):
        connection = http.client.HTTPConnection(server, timeout=5)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(1)
    raise SystemExit(f"{server} did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1")
    parser.add_argument("--prefill", default="127.0.0.1:8100", metavar="HOST:PORT")
    parser.add_argument("--decode", default="127.0.0.1:8200", metavar="HOST:PORT")
    args = parser.parse_args()
    Router.prefill_server, Router.decode_server = args.prefill, args.decode
    wait_for(args.prefill)
    wait_for(args.decode)
    with ThreadingHTTPServer(("127.0.0.1", args.port), Router) as server:
        print(f"ready on http://127.0.0.1:{args.port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
