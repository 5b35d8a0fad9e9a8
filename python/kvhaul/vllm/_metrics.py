"""Shows how transfers ended on vLLM's /metrics and in its periodic log line."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import Counter, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from .._engine.metrics import OPS, Series
from .._engine.results import Outcome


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
        for op in OPS:
            if done := [o for o in self.outcomes() if o.op == op and not o.code]:
                line[f"kvhaul_{op}s"] = len(done)
                line[f"kvhaul_{op}_mean_ms"] = round(1000 * sum(o.seconds for o in done) / len(done), 1)
        if pulled := sum(o.bytes for o in self.outcomes()):
            line["kvhaul_pulled_mb"] = round(pulled / 1e6, 3)
        failures = collections.Counter(
            f"kvhaul_recomputed_{o.code}" if o.op == "recompute" else f"kvhaul_failed_{o.op}s_{o.code}"
            for o in self.outcomes()
            if o.code
        )
        return {**line, **failures}


class Metrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, kinds: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, kinds, labels, engines)
        self._series = Series("vllm", kinds[Counter], kinds[Histogram], labels)
        for engine in engines.values():
            self._series.start(engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for outcome in Stats(transfer_stats_data).outcomes():
            self._series.observe(self.per_engine_labelvalues[engine_idx], outcome)
