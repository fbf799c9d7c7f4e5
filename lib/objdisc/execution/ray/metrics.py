"""A stage's progress as Ray metrics, which Prometheus can scrape."""

import functools

from ray.util.metrics import Gauge

from objdisc.progress import METRIC_DESCRIPTIONS, ProgressCallback


def create_gauge_callback(stage_name: str) -> ProgressCallback:
    """Return a callback that sets the `ray_objdisc_*` gauges, with `stage_name` as their label."""

    def set_gauges(completed: int, total: int, /, **metrics: float) -> None:
        for name, value in {"progress": completed / total, **metrics}.items():
            _get_gauge(name).set(value, {"stage": stage_name})

    return set_gauges


@functools.cache
def _get_gauge(name: str) -> Gauge:
    return Gauge(f"objdisc_{name}", METRIC_DESCRIPTIONS[name], tag_keys=("stage",))
