"""The `evaluate` command."""

import json
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument, Option

from objdisc.cli.options import DeviceOption, PathOrUri, parse_optional_path
from objdisc.cli.output import TerminalReporter, stderr, stdout
from objdisc.evaluation.detector_metrics import DetectorMetrics
from objdisc.storage.paths import parse_path
from objdisc.workflows.evaluate import evaluate_detector

MAX_PRINTED_CONFUSION_COUNT = 10

app = typer.Typer()


@app.command()
def evaluate(
    run: Annotated[PathOrUri, Argument(help="A run directory or a detector directory.")],
    labels: Annotated[PathOrUri, Argument(help="COCO, VOC or YOLO labels, with their images.")],
    coco: Annotated[
        PathOrUri | None, Option(help="A JSON file to write, of COCO results with the labels' ids.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one object, with scores as fractions.")] = False,
    device: DeviceOption = None,
) -> None:
    """Measure a trained detector on labelled images, by class name."""
    with TerminalReporter().track_task("evaluate") as progress:
        metrics = evaluate_detector(
            parse_path(run), parse_path(labels), parse_optional_path(coco), device, progress, owns_process=True
        )
    for problem in metrics.skipped_labels:
        stderr.print(f"skipped: {problem}")
    if as_json:
        print(json.dumps(metrics.to_json()))
    else:
        _print_classes(metrics)
        _print_confusions(metrics)
    unmatched_names = [name for name, class_metrics in metrics.classes.items() if not class_metrics.cluster_ids]
    if unmatched_names:
        stderr.print(f"No cluster is named {', '.join(map(repr, unmatched_names))}; `objdisc review` names clusters.")


def _print_classes(metrics: DetectorMetrics) -> None:
    table = Table(box=None)
    table.add_column("Class", overflow="fold")
    for heading in ("Objects", "AP50", "AP50-95", "Precision", "Recall"):
        table.add_column(heading, justify="right")

    def add_row(name: str, object_count: int, *fractions: float) -> None:
        table.add_row(name, str(object_count), *(f"{fraction:.1%}" for fraction in fractions))

    for name, item in metrics.classes.items():
        add_row(name, item.object_count, item.ap50, item.ap50_95, item.precision, item.recall)
    total_name = f"All, in {metrics.image_count} images"
    add_row(total_name, metrics.object_count, metrics.map50, metrics.map50_95, metrics.precision, metrics.recall)
    stdout.print(table)


def _print_confusions(metrics: DetectorMetrics) -> None:
    if not metrics.confusions:
        return
    table = Table(box=None)
    for heading in ("Labelled as", "Detected as"):
        table.add_column(heading, overflow="fold")
    table.add_column("Count", justify="right")
    for confusion in metrics.confusions[:MAX_PRINTED_CONFUSION_COUNT]:
        table.add_row(confusion.labeled_name, confusion.predicted_name, str(confusion.count))
    stdout.print()
    stdout.print(table)
