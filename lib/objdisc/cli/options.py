"""Options that several commands share, and parsers of option values."""

import re
from typing import Annotated

from typer import Argument, Option

from objdisc.config import Preset
from objdisc.errors import InputError
from objdisc.inference.writers import PredictionWriter
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.workflows.update import relink_run

PathOrUri = str  # typer's own Path type would corrupt "s3://"

IMAGES_OPTION = Option(help="A directory of unlabelled images to discover classes in.")
LabeledOption = Annotated[
    PathOrUri | None, Option(help="The known classes: COCO, VOC or YOLO labels. Default: VOC's 20, pretrained.")
]
HeldoutOption = Annotated[
    PathOrUri | None, Option(help="A directory of images to detect on. They are excluded from training.")
]
RunOutputOption = Annotated[PathOrUri, Option("--out", help="The run directory. Completed work in it is reused.")]
FinishedRunArgument = Annotated[PathOrUri, Argument(help="The directory of a finished run.")]
MovedImagesOption = Annotated[
    PathOrUri | None, Option("--images", help="The new path of the run's images, if they were moved. It is recorded.")
]
ImagesArgument = Annotated[PathOrUri, Argument(help="A directory of images, or one image.")]
PresetOption = Annotated[Preset | None, Option(help="Default: that of the run in --out, or else general.")]
ClusterCountOption = Annotated[
    int | None, Option("--clusters", help="The number of clusters. Default: estimated from the data.")
]
LimitOption = Annotated[int | None, Option(help="Use only the first N images of each input.", metavar="N")]
ConfigOption = Annotated[PathOrUri | None, Option(help="A YAML file of settings.")]
CocoOption = Annotated[PathOrUri | None, Option(help="A JSON file to write, of COCO results.")]
DrawOption = Annotated[PathOrUri | None, Option(help="A new or empty directory for the images with their boxes.")]
ClassesOption = Annotated[
    str | None, Option(help="Comma-separated class names, in the order of their ids. Default: every cluster.")
]
DeviceOption = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")]
ThresholdOption = Annotated[
    float | None,
    Option(min=0, max=1, help="The minimum score. Default: none in CSV and JSON, else the model's."),
]


def parse_optional_path(path: PathOrUri | None) -> StoragePath | None:
    """Parse the value of a path option that may be absent."""
    return parse_path(path) if path else None


def open_run(run: PathOrUri, moved_images: PathOrUri | None) -> StoragePath:
    """Return the path of a finished run, after recording the value of `--images`, if it is given."""
    run_path = parse_path(run)
    if moved_images:
        relink_run(run_path, parse_path(moved_images))
    return run_path


def build_prediction_writer(
    out: PathOrUri | None,
    coco: PathOrUri | None,
    draw: PathOrUri | None,
    yolo: PathOrUri | None = None,
    classes: str | None = None,
) -> PredictionWriter:
    """Return the writer for the options of these names, or raise `InputError` if they request no output."""
    if classes is not None and not (coco or yolo):
        raise InputError("--classes needs --coco or --yolo")
    writer = PredictionWriter(
        csv_path=parse_optional_path(out),
        coco_path=parse_optional_path(coco),
        image_directory=parse_optional_path(draw),
        yolo_directory=parse_optional_path(yolo),
        class_order=parse_class_names(classes),
    )
    if not writer.output_paths:
        raise InputError("no output was requested; give one, such as --out or --draw")
    return writer


def parse_class_names(option: str | None) -> list[str] | None:
    """Parse a comma-separated list of class names."""
    return None if option is None else [name for name in option.split(",") if name.strip()]


def parse_cluster_ids(option: str, cluster_count: int) -> list[int]:
    """Parse ids and inclusive ranges, such as `3,20-24`, into sorted ids below `cluster_count`."""
    cluster_ids: set[int] = set()
    for part in option.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        id_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not id_range or id_range.stop > cluster_count:
            raise InputError(f"{part!r} is not a cluster id or a range of them; ids run from 0 to {cluster_count - 1}")
        cluster_ids.update(id_range)
    return sorted(cluster_ids)
