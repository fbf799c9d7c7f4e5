"""The commands that create or resume a run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from objdisc.cli.options import (
    IMAGES_OPTION,
    ClusterCountOption,
    ConfigOption,
    HeldoutOption,
    LabeledOption,
    LimitOption,
    PathOrUri,
    PresetOption,
    RunOutputOption,
    parse_class_names,
)
from objdisc.cli.output import (
    TerminalReporter,
    print_estimate,
    print_report_path,
    print_scores,
    print_selfcheck,
    print_status,
    print_summary,
)
from objdisc.pipeline.stages import STAGES
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.status import read_status
from objdisc.storage.paths import parse_path
from objdisc.workflows.discover import run_challenge, run_demo, run_discovery
from objdisc.workflows.selfcheck import run_selfcheck
from objdisc.workflows.settings import build_settings, read_recorded_preset

app = typer.Typer()


@app.command()
def run(
    images: Annotated[PathOrUri, IMAGES_OPTION],
    out: RunOutputOption,
    labeled: LabeledOption = None,
    heldout: HeldoutOption = None,
    preset: PresetOption = None,
    cluster_count: ClusterCountOption = None,
    limit: LimitOption = None,
    config: ConfigOption = None,
    estimate: Annotated[bool, Option("--estimate", help="Only time a sample, and estimate the whole run.")] = False,
) -> None:
    """Discover classes and train their detector, from images to a submission."""
    run_path = parse_path(out)
    settings = build_settings(config, preset, cluster_count, limit, read_recorded_preset(run_path))
    inputs = RunInputs.from_paths(labeled, images, heldout)
    if estimate:
        from objdisc.workflows.estimate import estimate_resources

        print_estimate(estimate_resources(inputs, settings, run_path, TerminalReporter()))
    else:
        print_summary(run_discovery(inputs, settings, run_path, TerminalReporter()), run_path)


def run_up_to_stage(
    context: typer.Context,
    out: RunOutputOption,
    labeled: LabeledOption = None,
    images: Annotated[PathOrUri | None, IMAGES_OPTION] = None,
    heldout: HeldoutOption = None,
    preset: PresetOption = None,
    cluster_count: ClusterCountOption = None,
    limit: LimitOption = None,
    config: ConfigOption = None,
) -> None:
    """Run as far as the stage that the command names. Omitted options are those of the directory's last run."""
    run_path = parse_path(out)
    record = RunDirectory(run_path).read_record()
    recorded = record.inputs
    inputs = RunInputs.from_paths(labeled or recorded.labeled, images or recorded.images, heldout or recorded.heldout)
    settings = build_settings(config, preset, cluster_count, limit, record.setting_values)
    print_summary(run_discovery(inputs, settings, run_path, TerminalReporter(), context.info_name), run_path)


for _stage in STAGES:
    _panel = "Stages (each first runs those before it that are not done)"
    app.command(_stage.name, help=_stage.description, rich_help_panel=_panel)(run_up_to_stage)


@app.command()
def status(run: Annotated[PathOrUri, Argument(help="A run directory.")]) -> None:
    """Show which stages of a run are done, and how its last execution ended."""
    print_status(read_status(RunDirectory(parse_path(run))))


@app.command()
def selfcheck(
    labeled: Annotated[PathOrUri, Option(help="COCO, VOC or YOLO labels of two or more classes.")],
    out: RunOutputOption,
    hide: Annotated[str | None, Option(help="Comma-separated classes. Default: a third of them.")] = None,
    preset: PresetOption = None,
    cluster_count: ClusterCountOption = None,
    limit: LimitOption = None,
    config: ConfigOption = None,
) -> None:
    """Hide some labelled classes from training, and measure whether discovery recovers them."""
    run_path = parse_path(out)
    settings = build_settings(config, preset, cluster_count, limit, read_recorded_preset(run_path))
    print_selfcheck(run_selfcheck(parse_path(labeled), parse_class_names(hide), settings, run_path, TerminalReporter()))
    print_report_path(run_path)


@app.command()
def challenge(
    data: Annotated[Path, Option(help="The directory of VOC 2007 and COCO. Missing parts are downloaded (15 GB).")],
    out: RunOutputOption,
    limit: LimitOption = None,
    config: ConfigOption = None,
) -> None:
    """Run and score the official protocol."""
    run_path = parse_path(out)
    record, scores = run_challenge(data, build_settings(config, "challenge", limit=limit), run_path, TerminalReporter())
    print_summary(record, run_path)
    print_scores(scores)


@app.command()
def demo(out: Annotated[Path, Option(help="The run directory.")] = Path("runs/demo")) -> None:
    """Draw images of a few labelled and several unlabelled shapes, then discover, detect and score."""
    record, scores = run_demo(out, TerminalReporter())
    print_scores(scores)
    print_summary(record, out)
