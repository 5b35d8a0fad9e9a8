"""Shows how transfers ended on vLLM's /metrics and in its periodic log line."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import Counter, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from .._engine.results import Outcome

_OPS = ("offer", "pull")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Stats(KVConnectorStats):
    """The outcomes of some steps. They reach the API server as plain lists."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Stats:
        return cls({"outcomes": list(map(list, outcomes))})

    def outcomes(self) -> Iterator[Outcome]:
        return map(Outcome._make, self.data.get("outcomes", ()))

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data.get("outcomes")

    def aggregate(self, other: Stats) -> Stats:
        # vLLM gives the same data to the log and to Prometheus, so it is never changed in place.
        return Stats({"outcomes": self.data.get("outcomes", []) + other.data.get("outcomes", [])})

    def reduce(self) -> dict[str, float]:
        line: dict[str, float] = {}
        for op in _OPS:
            if done := [o for o in self.outcomes() if o.op == op and not o.code]:
                line[f"kvhaul_{op}s"] = len(done)
                line[f"kvhaul_{op}_mean_ms"] = round(1000 * sum(o.seconds for o in done) / len(done), 1)
        if pulled := sum(o.bytes for o in self.outcomes()):
            line["kvhaul_pulled_mb"] = round(pulled / 1e6, 3)
        failures = collections.Counter(f"kvhaul_failed_{o.op}s_{o.code}" for o in self.outcomes() if o.code)
        return {**line, **failures}


class Metrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, kinds: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, kinds, labels, engines)

        def metric(kind: type, name: str, help: str, *more_labels: str, **options: Any) -> Any:
            return kinds[kind](f"vllm:kvhaul_{name}", help, labelnames=[*labels, *more_labels], **options)

        self._transfers = metric(Counter, "transfers", "Offers and pulls that ended ok.", "op")
        self._failures = metric(
            Counter, "failures", "Offers and pulls that failed or were not made.", "op", "code"
        )
        self._bytes = metric(Counter, "bytes", "Bytes pulled.", "transport")
        self._seconds = metric(
            Histogram, "transfer_seconds", "The time of each ok transfer.", "op", buckets=_SECONDS
        )
        self._staging = metric(Counter, "staging_seconds", "Time in copies to and from the pool.", "op")
        for engine in engines.values():
            for op in _OPS:  # So that the first transfer shows as an increase.
                for family in (self._transfers, self._seconds, self._staging):
                    family.labels(*engine, op)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for outcome in Stats(transfer_stats_data).outcomes():
            self._staging.labels(*engine, outcome.op).inc(outcome.staging_seconds)
            if outcome.code:
                self._failures.labels(*engine, outcome.op, outcome.code).inc()
                continue
            self._transfers.labels(*engine, outcome.op).inc()
            self._seconds.labels(*engine, outcome.op).observe(outcome.seconds)
            if outcome.bytes:
                self._bytes.labels(*engine, outcome.transport).inc(outcome.bytes)
