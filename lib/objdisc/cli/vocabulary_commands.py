"""The commands of the `vocabulary` extra. Each imports the model code only after its options are validated."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from objdisc.cli.options import (
    CocoOption,
    ConfigOption,
    DeviceOption,
    DrawOption,
    FinishedRunArgument,
    HeldoutOption,
    ImagesArgument,
    LimitOption,
    MovedImagesOption,
    PathOrUri,
    RunOutputOption,
    ThresholdOption,
    build_prediction_writer,
    open_run,
    parse_optional_path,
)
from objdisc.cli.output import TerminalReporter, print_predictions, print_report_path, print_summary, stderr, stdout
from objdisc.config import OWL_VIT, Preset, ResourceSettings
from objdisc.data.sources import scan_images
from objdisc.errors import InputError
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.inputs import RunInputs
from objdisc.storage.output_directories import validate_output_directory
from objdisc.storage.paths import parse_path
from objdisc.workflows.prediction_outputs import validate_prediction_outputs
from objdisc.workflows.settings import build_settings

if TYPE_CHECKING:
    from objdisc.models.open_vocabulary.prompts import Example, Prompt
    from objdisc.search.finder import Finder

HELP_PANEL = "Open vocabulary (needs the `vocabulary` extra)"

TextsOption = Annotated[
    list[str] | None, Option("--text", help="A class name or phrase, with | between synonyms. Repeatable.")
]
VocabularyOption = Annotated[
    PathOrUri | None, Option(help="A file with one such text per line, or a directory that `bake` wrote.")
]
ExamplesOption = Annotated[
    list[str] | None, Option("--example", help="An example image of a class.", metavar="NAME=IMAGE@X1,Y1,X2,Y2")
]
ClustersOption = Annotated[
    list[str] | None, Option("--cluster", help="A run's cluster, whose regions are the examples.", metavar="RUN:ID")
]
EverydayOption = Annotated[bool, Option("--everyday", help="The built-in list of over 1,000 everyday objects.")]
ModelOption = Annotated[
    str | None, Option(help=f"OWL-ViT, OWLv2 or Grounding DINO, by hub name or directory. Default: {OWL_VIT}")
]
IndexOption = Annotated[
    PathOrUri | None, Option(help="A directory that stores the images' embeddings for later queries.")
]

STUDENT_PRESET = "self_supervised"  # a student of `general` would contain its teacher

app = typer.Typer()


@app.command(rich_help_panel=HELP_PANEL)
def find(
    images: ImagesArgument,
    texts: TextsOption = None,
    vocabulary: VocabularyOption = None,
    examples: ExamplesOption = None,
    clusters: ClustersOption = None,
    everyday: EverydayOption = False,
    out: Annotated[PathOrUri | None, Option(help="A CSV to write: detection.csv's columns, and `name`.")] = None,
    coco: CocoOption = None,
    draw: DrawOption = None,
    threshold: ThresholdOption = None,
    model: ModelOption = None,
    index: IndexOption = None,
    device: DeviceOption = None,
    config: ConfigOption = None,
) -> None:
    """Find objects by name or by example."""
    writer = build_prediction_writer(out, coco, draw)
    resources = _apply_device(build_settings(config).resources, device)
    index_path = parse_optional_path(index)
    listing = scan_images(parse_path(images))
    other_input_paths = [parse_path(path) for path in (vocabulary, config) if path]
    validate_prediction_outputs(writer, listing.images, other_input_paths, index_path)
    device = device or _get_device_name(resources)
    finder = _build_finder(model, device, vocabulary, texts, examples, clusters, everyday)
    from objdisc.workflows.find import find_objects

    with TerminalReporter().track_task("find") as progress:
        summary = find_objects(finder, listing, writer, threshold, index_path, resources, progress)
    print_predictions(writer, summary)


@app.command(rich_help_panel=HELP_PANEL)
def bake(
    out: Annotated[PathOrUri, Option(help="A new or empty directory.")],
    texts: TextsOption = None,
    vocabulary: VocabularyOption = None,
    examples: ExamplesOption = None,
    clusters: ClustersOption = None,
    everyday: EverydayOption = False,
    model: ModelOption = None,
    rows_only: Annotated[bool, Option("--rows-only", help="Save the vocabulary without the image encoder.")] = False,
) -> None:
    """Encode a vocabulary once, and save it as a detector that has no text encoder."""
    validate_output_directory(parse_path(out))
    _build_finder(model, None, vocabulary, texts, examples, clusters, everyday).save(out, with_model=not rows_only)
    stderr.print(f"Wrote {out}")


@app.command(rich_help_panel=HELP_PANEL)
def name(
    run: FinishedRunArgument,
    vocabulary: VocabularyOption = None,
    model: ModelOption = None,
    index: IndexOption = None,
    config: ConfigOption = None,
    images: MovedImagesOption = None,
) -> None:
    """Suggest names for a run's clusters, in its report and as a review file."""
    completed_run = CompletedRun.load(open_run(run, images))
    resources = build_settings(config).resources
    finder = _build_finder(model, _get_device_name(resources), vocabulary, everyday=not vocabulary)
    from objdisc.workflows.name_clusters import name_clusters

    summary = name_clusters(completed_run, finder, parse_optional_path(index), resources, TerminalReporter())
    stdout.print(
        f"Suggested a name for {summary.confident_count} of {summary.cluster_count} clusters. "
        f"To apply them all: objdisc review {run} {summary.review_path}"
    )
    print_report_path(completed_run.path)


@app.command(rich_help_panel=HELP_PANEL)
def teach(
    images: ImagesArgument,
    out: RunOutputOption,
    texts: TextsOption = None,
    vocabulary: VocabularyOption = None,
    examples: ExamplesOption = None,
    clusters: ClustersOption = None,
    model: ModelOption = None,
    index: IndexOption = None,
    heldout: HeldoutOption = None,
    preset: Annotated[Preset | None, Option(help=f"The student's. Default: {STUDENT_PRESET}.")] = None,
    limit: LimitOption = None,
    config: ConfigOption = None,
) -> None:
    """Train a small detector on the boxes that an open-vocabulary model finds."""
    inputs = RunInputs.from_paths(None, images, heldout)
    settings = build_settings(config, preset, limit=limit, recorded_values={"preset": STUDENT_PRESET})
    finder = _build_finder(model, _get_device_name(settings.resources), vocabulary, texts, examples, clusters)
    from objdisc.workflows.distill import distill_detector

    run_path = parse_path(out)
    record = distill_detector(finder, inputs, settings, run_path, parse_optional_path(index), TerminalReporter())
    print_summary(record, run_path)


def parse_example(option: str) -> Example:
    """Parse `[NAME=]IMAGE[@x1,y1,x2,y2]`. The default name is the file's stem."""
    from objdisc.models.open_vocabulary.prompts import Example

    image = option
    box = None
    box_match = re.fullmatch(r"(.*)@([-\d.,\s]+)", option)
    if box_match:
        try:
            x1, y1, x2, y2 = map(float, box_match[2].split(","))
        except ValueError as error:
            raise InputError(f"the box of --example must be four numbers, @x1,y1,x2,y2, got {option!r}") from error
        image = box_match[1]
        box = (x1, y1, x2, y2)
    name_match = None if Path(image).is_file() else re.fullmatch(r"([^=/]+)=(.+)", image)
    return Example(name_match[1], name_match[2], box) if name_match else Example(Path(image).stem, image, box)


def _load_cluster_examples(option: str) -> list[Example]:
    """Parse `RUN:ID`, and return that cluster's image prompts."""
    run, _, cluster_id = option.rpartition(":")
    if not run or not cluster_id.isdecimal():
        raise InputError(f"--cluster must be a run directory and a cluster id, such as runs/first:31, got {option!r}")
    completed_run = CompletedRun.load(parse_path(run))
    from objdisc.workflows.name_clusters import build_cluster_examples

    return build_cluster_examples(completed_run, int(cluster_id))


def _apply_device(resources: ResourceSettings, device: str | None) -> ResourceSettings:
    """Return `resources` with `gpus` overridden by `--device`, so that Ray's workers follow the option too."""
    if not device:
        return resources
    return resources.model_copy(update={"gpus": (resources.gpus or None) if device.startswith("cuda") else 0})


def _get_device_name(resources: ResourceSettings) -> str | None:
    """Return the device that `resources` requires of this process, or None for the default device."""
    return "cpu" if resources.gpus == 0 else None


def _build_finder(
    model: str | None,
    device: str | None,
    vocabulary: PathOrUri | None,
    texts: list[str] | None = None,
    examples: list[str] | None = None,
    clusters: list[str] | None = None,
    everyday: bool = False,
) -> Finder:
    """Build the finder that the options describe. Class ids follow the order of the parameters."""
    from objdisc.models.open_vocabulary.prompts import parse_prompts, read_text_prompts

    baked_directory = vocabulary if vocabulary and parse_path(vocabulary).is_dir() else None
    prompts: list[Prompt] = []
    if vocabulary and not baked_directory:
        prompts += read_text_prompts(parse_path(vocabulary))
    prompts += texts or []
    prompts += map(parse_example, examples or [])
    for option in clusters or []:
        prompts += _load_cluster_examples(option)
    if not parse_prompts(prompts) and not baked_directory and not everyday:
        raise InputError("the vocabulary is empty; give --text, --vocabulary, --example, --cluster or --everyday")
    if baked_directory and model:
        raise InputError(f"the vocabulary {baked_directory} specifies its model; omit --model")
    from objdisc.search.finder import Finder

    finder = Finder.load(baked_directory, device) if baked_directory else Finder(model=model or OWL_VIT, device=device)
    return finder.adding(*prompts, everyday=everyday)
