"""Reclusters a run's stored regions with several seeds, and scores them. It needs no Ray and does not alter the run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import yaml
from typer import Argument, Option

from objdisc.cli.options import parse_class_names
from objdisc.clustering.algorithm import cluster_with_filtering, compute_region_budget
from objdisc.clustering.region_statistics import ClusteringParameters, RegionStatistics
from objdisc.config import ClusterSettings, resolve_settings
from objdisc.data.formats.submission import SubmissionTable
from objdisc.data.images import ImageRecord
from objdisc.data.manifest import read_manifest
from objdisc.evaluation.error_analysis import analyze_errors
from objdisc.evaluation.evaluator import compute_scores
from objdisc.evaluation.ground_truth import GroundTruth
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import RunRecord
from objdisc.run_store.regions import RegionReader
from objdisc.structures.regions import UNASSIGNED, ClusterAssignments

# The printed scores, each with its factor. Fractions are printed as percentages.
SCORE_FACTORS = {"novel_auc": 100, "ranking_score": 100, "strict_auc": 100, "well_found_objects": 1, "clusters": 1}
VARIANT_COLUMN_WIDTH = 34


def parse_variant(variant: str, record: RunRecord) -> tuple[ClusteringParameters, ClusterSettings]:
    """Apply overrides such as `trim: 0, count: 80` to the default parameters and the run's `cluster` settings."""
    overrides = yaml.safe_load(f"{{{variant}}}")
    parameter_names = {field.name for field in dataclasses.fields(ClusteringParameters)}
    parameter_values = {name: value for name, value in overrides.items() if name in parameter_names}
    setting_values = {name: value for name, value in overrides.items() if name not in parameter_names}
    settings = resolve_settings(record.setting_values, {"cluster": setting_values})
    return dataclasses.replace(
        ClusteringParameters.from_settings(settings.cluster), **parameter_values
    ), settings.cluster


def recluster_regions(
    reader: RegionReader,
    images: Sequence[ImageRecord],
    parameters: ClusteringParameters,
    settings: ClusterSettings,
    seed_count: int,
) -> list[SubmissionTable]:
    """Return the rows of `discovery.csv` for each seed in `range(seed_count)`."""
    regions = reader.select_top(compute_region_budget(settings, len(images)))
    statistics = RegionStatistics.from_regions(regions, parameters)
    boxes = np.concatenate([batch.boxes for batch in regions.read_batches()])
    tables = []
    for seed in range(seed_count):
        cluster_ids = cluster_with_filtering(statistics, len(images), settings, seed, parameters).cluster_ids
        assignments = ClusterAssignments(image_indices=statistics.image_indices, boxes=boxes, cluster_ids=cluster_ids)
        tables.append(SubmissionTable.from_assignments(assignments[cluster_ids != UNASSIGNED], images))
    return tables


def main(
    run_path: Annotated[Path, Argument(help="A run directory whose extract stage is complete.")],
    truth_path: Annotated[Path, Option("--truth", help="The COCO ground truth of its images.")],
    variants: Annotated[
        list[str] | None,
        Argument(help="Overrides of the clustering parameters or the `cluster` settings: 'trim: 0, count: 80'."),
    ] = None,
    known: Annotated[str | None, Option(help="Comma-separated known classes. Default: VOC's 20.")] = None,
    seed_count: Annotated[int, Option("--seeds", min=1, help="The number of seeds.")] = 5,
) -> None:
    """Print the scores of the run's settings and of each variant, and the error breakdown of the former."""
    run = RunDirectory(run_path)
    record = run.read_record()
    if record.stages.extract is None:
        raise typer.BadParameter(f"{run_path} has no complete extract stage")
    extract_directory = run.get_recorded_directories(record)["extract"]
    images = read_manifest(extract_directory.path)
    if not images:  # runs of early releases have no manifest
        images = RunInputs.from_record(record).list_unlabeled_files()[: record.settings.limit]
    reader = RegionReader(extract_directory)
    ground_truth = GroundTruth.read(truth_path)
    known_class_names = parse_class_names(known)

    def print_scores(label: str, tables: Sequence[SubmissionTable]) -> None:
        seed_scores = [compute_scores(table, ground_truth, known_class_names=known_class_names) for table in tables]
        columns = ([scores[name] * factor for scores in seed_scores] for name, factor in SCORE_FACTORS.items())
        cells = (f"{np.mean(values):11.2f} ± {np.std(values):.2f}" for values in columns)
        print(label.ljust(VARIANT_COLUMN_WIDTH), *cells, flush=True)

    header = f"mean ± standard deviation of {seed_count}"
    print(header.ljust(VARIANT_COLUMN_WIDTH), *(f"{name:>18}" for name in SCORE_FACTORS))
    baseline_tables = recluster_regions(reader, images, *parse_variant("", record), seed_count)
    print_scores("as run", baseline_tables)
    for variant in variants or []:
        parameters, settings = parse_variant(variant, record)
        print_scores(variant, recluster_regions(reader, images, parameters, settings, seed_count))

    breakdown = analyze_errors(baseline_tables[0], ground_truth, ground_truth.get_known_mask(known_class_names))
    for label, fractions in (("objects", breakdown.objects), ("rows", breakdown.regions)):
        cells = (f"{error_type} {fraction:.1%}" for error_type, fraction in fractions.items())
        print(f"{label}, as run with seed 0:", ", ".join(cells))


if __name__ == "__main__":
    typer.run(main)
