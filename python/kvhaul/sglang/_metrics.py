"""Shows how transfers ended on SGLang's /metrics, which adds up the counts of all its processes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from sglang.srt import runtime_context as options

from .._engine.metrics import Series
from .._engine.results import Outcome


@functools.cache
def counter_of_outcomes(mode: str) -> Callable[[Outcome], None]:
    if not options.get_observability().enable_metrics:
        return lambda _: None
    # This must be imported only after SGLang has named the folder in which its processes keep their counts.
    from prometheus_client import Counter, Histogram

    series = Series("sglang", Counter, Histogram, ["model_name", "engine_type"])
    values = options.get_serving().served_model_name, mode
    series.start(values)
    return functools.partial(series.observe, values)
