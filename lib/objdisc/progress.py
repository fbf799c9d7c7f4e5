"""Interfaces through which long tasks report their progress."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from pydantic import JsonValue

METRIC_DESCRIPTIONS = {
    "progress": "The completed fraction of the stage.",
    "images_per_second": "Images per second since the stage's first shard started.",
    "regions": "The number of regions or detections written.",
    "skipped_images": "The number of skipped images.",
    "training_loss": "The training loss of the proposal generator.",
    "worker_gigabytes": "The peak memory of the worker that reported last.",
}


class ProgressCallback(Protocol):
    def __call__(self, completed: int, total: int, /, **metrics: float) -> None:
        """Report that `completed` of `total` units are done. `metrics` has keys of `METRIC_DESCRIPTIONS`."""


class ProgressReporter(Protocol):
    def track_task(self, name: str) -> AbstractContextManager[ProgressCallback]:
        """Show the progress of a stage or another task for the duration of a `with` block."""

    def report_stage_result(self, name: str, result: Mapping[str, JsonValue], reused: bool) -> None:
        """Show a stage's result, as `run.json` stores it. `reused` is true if the stage was already complete."""


def ignore_progress(completed: int, total: int, /, **metrics: float) -> None:
    """Discard a progress report."""
