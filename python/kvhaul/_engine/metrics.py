"""The series that a connector adds to its engine's /metrics. They are the same in every engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .results import Outcome

OPS = ("offer", "pull")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

# Prometheus sees a counter's first increase only if the series was there before, so these start at 0.
_FAILURES = """
abandoned bad_params busy cache_reset cancelled copy_failed corrupt incompatible lease_expired missing_media
no_transport not_offered other_connector other_weights peer_lost plugin_crashed shutdown sidecar_lost stalled
timeout transport_error unauthorized unfenced wrong_role
""".split()  # noqa: SIM905
_REASONS = [*_FAILURES, "discarded", "no_params", "other_sample", "preempted", "unusable"]


class Series:
    def __init__(self, engine: str, counter: Any, histogram: Any, labels: Sequence[str]) -> None:
        """`counter` and `histogram` are prometheus_client's classes, or the engine's substitutes for them."""

        def metric(kind: Any, name: str, help: str, *more_labels: str, **options: Any) -> Any:
            return kind(f"{engine}:kvhaul_{name}", help, labelnames=[*labels, *more_labels], **options)

        self._transfers = metric(counter, "transfers", "Offers and pulls that ended ok.", "op")
        self._failures = metric(
            counter, "failures", "Offers and pulls that failed or were not made.", "op", "code"
        )
        self._recomputed = metric(
            counter, "recomputed", "Prompts that were to be handed over, and were computed again.", "reason"
        )
        self._tokens = metric(counter, "recomputed_tokens", "The tokens of the prompts computed again.")
        self._bytes = metric(counter, "bytes", "Bytes pulled.", "transport")
        self._without_rdma = metric(
            counter, "pulls_without_rdma", "Pulls that used tcp, on a machine that has RDMA."
        )
        self._seconds = metric(
            histogram, "transfer_seconds", "The time of each ok transfer.", "op", buckets=_SECONDS
        )
        self._staging = metric(counter, "staging_seconds", "Time in copies to and from the pool.", "op")

    def start(self, values: Sequence[object]) -> None:
        """`values` are those of the engine's own labels."""
        for op in OPS:
            for family in (self._transfers, self._seconds, self._staging):
                family.labels(*values, op)
        for code in _FAILURES:
            self._failures.labels(*values, "pull", code)
        for reason in _REASONS:
            self._recomputed.labels(*values, reason)
        for family in (self._tokens, self._without_rdma):
            family.labels(*values)

    def observe(self, values: Sequence[object], outcome: Outcome) -> None:
        if outcome.op == "recompute":
            self._recomputed.labels(*values, outcome.code).inc()
            self._tokens.labels(*values).inc(outcome.tokens)
            return
        self._staging.labels(*values, outcome.op).inc(outcome.staging_seconds)
        if outcome.code:
            self._failures.labels(*values, outcome.op, outcome.code).inc()
            return
        self._transfers.labels(*values, outcome.op).inc()
        self._seconds.labels(*values, outcome.op).observe(outcome.seconds)
        if outcome.bytes:
            self._bytes.labels(*values, outcome.transport).inc(outcome.bytes)
        if outcome.is_without_rdma:
            self._without_rdma.labels(*values).inc()
