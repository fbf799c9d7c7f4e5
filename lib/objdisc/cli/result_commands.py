"""The commands that read or change a finished run."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from objdisc.cli.options import (
    ClassesOption,
    CocoOption,
    DeviceOption,
    DrawOption,
    FinishedRunArgument,
    ImagesArgument,
    MovedImagesOption,
    PathOrUri,
    ThresholdOption,
    build_prediction_writer,
    open_run,
    parse_class_names,
    parse_cluster_ids,
    parse_optional_path,
)
from objdisc.cli.output import (
    TerminalReporter,
    print_predictions,
    print_report_path,
    print_scores,
    print_summary,
    print_update,
    stderr,
    stdout,
)
from objdisc.data.sources import scan_images
from objdisc.errors import InputError
from objdisc.evaluation.evaluator import score_files
from objdisc.inference.metadata import find_detector_directory
from objdisc.models.baked_vocabulary import is_baked_vocabulary
from objdisc.review.schema import read_review
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.images import MISSING_IMAGE_REASON
from objdisc.storage.paths import parse_path
from objdisc.workflows.export import DEFAULT_FORMATS, DEFAULT_VALIDATION_FRACTION, DatasetOptions, export_run
from objdisc.workflows.prediction_outputs import validate_prediction_outputs
from objdisc.workflows.update import add_images, apply_review, rewrite_report, undo_last_update

app = typer.Typer()


@app.command()
def report(
    run: FinishedRunArgument,
    truth: Annotated[
        PathOrUri | None, Option(help="COCO JSON for the run's images. It adds curves and scores.")
    ] = None,
    compare: Annotated[PathOrUri | None, Option(help="Another run on the same images. It needs --truth.")] = None,
    known: Annotated[str | None, Option(help="Comma-separated known classes. Default: the run's.")] = None,
    images: MovedImagesOption = None,
) -> None:
    """Write a run's report again, with scores if --truth is given."""
    if not truth and (compare or known):
        raise InputError("--compare and --known need --truth")
    run_path = open_run(run, images)
    truth_path = parse_optional_path(truth)
    rewrite_report(run_path, TerminalReporter(), truth_path, parse_class_names(known), parse_optional_path(compare))
    print_report_path(run_path)


@app.command()
def review(
    run: FinishedRunArgument,
    file: Annotated[PathOrUri, Argument(help="A review file, as the report saves it.")],
    images: MovedImagesOption = None,
) -> None:
    """Name, merge, split and reject clusters, and drop wrong regions. Only the heads that change are retrained."""
    run_path = open_run(run, images)
    print_update(apply_review(run_path, read_review(parse_path(file)), TerminalReporter()), run_path)


@app.command()
def add(
    run: FinishedRunArgument,
    sources: Annotated[list[PathOrUri], Argument(help="Directories of images, or images.")],
    images: MovedImagesOption = None,
) -> None:
    """Extract the images that a run lacks, and add their regions to its clusters or to new ones."""
    run_path = open_run(run, images)
    print_update(add_images(run_path, [parse_path(source) for source in sources], TerminalReporter()), run_path)


@app.command()
def undo(run: FinishedRunArgument) -> None:
    """Revert the last review or addition."""
    run_path = parse_path(run)
    record, undone_path = undo_last_update(run_path, TerminalReporter())
    stdout.print(f"The state that was undone is in {run_path / undone_path}")
    print_summary(record, run_path)


@app.command()
def export(
    run: FinishedRunArgument,
    out: Annotated[PathOrUri | None, Option(help="A new or empty directory. Default: RUN/export.")] = None,
    formats: Annotated[str, Option("--format", help="Comma-separated formats to write; also onnx.")] = ",".join(
        DEFAULT_FORMATS
    ),
    clusters: Annotated[str | None, Option(help="Cluster ids, such as 3,20-24. Default: all.")] = None,
    classes: ClassesOption = None,
    min_score: Annotated[float, Option(help="The minimum score of a region in the data sets.")] = 0,
    validation_fraction: Annotated[
        float, Option("--val-fraction", help="The fraction of the images in the validation split.")
    ] = DEFAULT_VALIDATION_FRACTION,
    images: MovedImagesOption = None,
) -> None:
    """Write the regions as data sets, and the detector as a self-contained directory."""
    options = DatasetOptions(
        class_order=parse_class_names(classes), min_score=min_score, validation_fraction=validation_fraction
    )
    completed = CompletedRun.load(open_run(run, images))
    output_directory = parse_optional_path(out) or completed.path / "export"
    cluster_ids = None
    if clusters is not None:
        requested_ids = parse_cluster_ids(clusters, len(completed.detector_metadata.cluster_names))
        cluster_ids = completed.select_reported_clusters(requested_ids)
    summary = export_run(completed, output_directory, formats.lower().replace(",", " ").split(), cluster_ids, options)
    for image_id in summary.missing_image_ids:
        stderr.print(f"skipped: {image_id}: {MISSING_IMAGE_REASON}")
    _print_unmatched_classes(summary.unmatched_class_names)
    stderr.print(f"Wrote {output_directory}")


@app.command()
def predict(
    run: Annotated[PathOrUri, Argument(help="A run directory, a detector directory or a baked vocabulary.")],
    images: ImagesArgument,
    out: Annotated[PathOrUri | None, Option(help="A CSV to write: detection.csv's columns, and `name`.")] = None,
    coco: CocoOption = None,
    yolo: Annotated[PathOrUri | None, Option(help="A new or empty directory for the images with YOLO labels.")] = None,
    draw: DrawOption = None,
    classes: ClassesOption = None,
    threshold: ThresholdOption = None,
    device: DeviceOption = None,
) -> None:
    """Run a trained detector on new images, without Ray."""
    writer = build_prediction_writer(out, coco, draw, yolo, classes)
    is_baked = is_baked_vocabulary(parse_path(run))
    model_directory = parse_path(run) if is_baked else find_detector_directory(parse_path(run))
    listing = scan_images(parse_path(images))
    validate_prediction_outputs(writer, listing.images)
    with TerminalReporter().track_task("predict") as progress:
        if is_baked:
            from objdisc.search.finder import Finder
            from objdisc.workflows.find import find_objects

            summary = find_objects(Finder.load(run, device), listing, writer, threshold, None, None, progress)
        else:
            from objdisc.workflows.predict import predict_images

            summary = predict_images(model_directory, listing, writer, threshold, device, progress)
    print_predictions(writer, summary)
    _print_unmatched_classes(summary.unmatched_class_names)
    if writer.yolo_directory:
        stderr.print(f"Wrote the images and their YOLO labels to {writer.yolo_directory}")


@app.command()
def score(
    discovery: Annotated[PathOrUri, Option(help="discovery.csv")],
    truth: Annotated[PathOrUri, Option(help="COCO JSON for the discovery images.")],
    detection: Annotated[PathOrUri | None, Option(help="detection.csv")] = None,
    heldout_truth: Annotated[PathOrUri | None, Option(help="COCO JSON for the held-out images.")] = None,
    known: Annotated[str | None, Option(help="Comma-separated known classes. Default: VOC's 20.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one object, with scores as fractions.")] = False,
) -> None:
    """Compute a submission's official and strict scores."""
    if (detection is None) != (heldout_truth is None):
        raise InputError("--detection and --heldout-truth must be given together")
    heldout_paths = (parse_path(detection), parse_path(heldout_truth)) if detection and heldout_truth else None
    scores = score_files(parse_path(discovery), parse_path(truth), heldout_paths, parse_class_names(known))
    if as_json:
        print(json.dumps(scores))
    else:
        print_scores(scores)


def _print_unmatched_classes(names: list[str]) -> None:
    for name in names:
        stderr.print(f"No cluster is named {name!r}, so that class of --classes has no boxes.")
