"""Times `cluster`, `train`, `reduce` and `score` on synthetic regions. docs/performance.md has the commands."""

import functools
import json
import math
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from typer import Argument, Option

from benchmarks.synthetic_boxes import CLASS_COUNT, generate_boxes, get_image_file_name, write_ground_truth
from benchmarks.timing import run_in_new_process
from objdisc.config import resolve_settings
from objdisc.data.formats.submission import DISCOVERY_COLUMNS, SubmissionTable, write_submission_csv
from objdisc.data.images import ImageRecord
from objdisc.execution.base import IMAGES_PER_SHARD, get_peak_gigabytes
from objdisc.execution.build import open_executor
from objdisc.inference.metadata import METADATA_FILE_NAME
from objdisc.models.spec import ExtractorSpec
from objdisc.pipeline.plan import Plan
from objdisc.pipeline.runner import run_stage
from objdisc.pipeline.stages import STAGES
from objdisc.progress import ignore_progress
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import DetectResult, ExtractResult, RunRecord, StageResult
from objdisc.storage.artifacts import ArtifactDirectory, ShardMetadata
from objdisc.storage.files import map_in_threads, write_bytes
from objdisc.storage.parquet import serialize_table
from objdisc.structures.arrays import Array
from objdisc.structures.regions import KnownClassPredictions, Regions, RegressionPairs

PARTS = ("cluster", "train", "reduce", "score")

DEFAULT_IMAGE_COUNT = 82_783  # COCO train2014
DEFAULT_SUBMISSION_ROW_COUNT = 1_000_000
REGIONS_PER_IMAGE = 48
EMBEDDING_DIM = 384
CENTER_COUNT = 2000
KNOWN_CLASS_COUNT = 20
NOISE_VECTOR_COUNT = 50_000
SHARD_WRITER_THREAD_COUNT = 4  # each holds a shard in memory
MIN_LEAN_SCORE = 0.55  # `cluster` selects the 20 highest of every 48 uniform scores, which are above this
# Copies of frozen_rcnn's constants. Importing them would add torch to each stage's peak memory.
BOX_FEATURE_DIM = 256
REGRESSION_PAIRS_PER_REGION = 4

GROUND_TRUTH_FILE_NAME = "truth.json"
SUBMISSION_FILE_NAME = "rows.csv"


class SharedArrays(NamedTuple):
    """The random values that all shards reuse."""

    box_features: Array  # [regions per shard, P * F]
    centers: Array  # [CENTER_COUNT, EMBEDDING_DIM]
    noise_vectors: Array  # [NOISE_VECTOR_COUNT, EMBEDDING_DIM]


def build_synthetic_plan(directory: Path, image_count: int, cluster_count: int) -> Plan:
    """Return a plan for image files that do not exist. Plans with the same `image_count` share their regions."""
    settings = resolve_settings({"preset": "self_supervised", "cluster": {"count": cluster_count}})
    plan = Plan(
        run=RunDirectory(directory / str(image_count)),
        inputs=RunInputs(),
        settings=settings,
        extractor_spec=ExtractorSpec.from_settings(settings, backbone_sha256="generated"),  # reads no weights
        images=[
            ImageRecord(str(index), f"/data/train2014/{get_image_file_name(index)}", 150_000 + index, index)
            for index in range(image_count)
        ],
        keys={stage.name: "generated" if stage.name in ("base", "extract") else str(cluster_count) for stage in STAGES},
    )
    return plan.resolve_directories()


@functools.cache
def generate_shared_arrays() -> SharedArrays:
    """Return the same arrays in every process."""
    rng = np.random.default_rng(0)
    box_feature_shape = (IMAGES_PER_SHARD * REGIONS_PER_IMAGE, REGRESSION_PAIRS_PER_REGION * BOX_FEATURE_DIM)
    return SharedArrays(
        box_features=rng.normal(size=box_feature_shape).clip(min=0).astype(np.float16),
        centers=rng.standard_normal((CENTER_COUNT, EMBEDDING_DIM), np.float32),
        noise_vectors=rng.standard_normal((NOISE_VECTOR_COUNT, EMBEDDING_DIM), np.float32),
    )


def write_shard(directory: ArtifactDirectory, image_count: int, is_lean: bool, shard_index: int) -> None:
    """Write regions whose embeddings are noisy copies of the centers.

    Args:
        is_lean: whether to write zeros for the values that `cluster` only copies or skips.
    """
    rng = np.random.default_rng(shard_index)
    shared = generate_shared_arrays()
    start_index = shard_index * IMAGES_PER_SHARD
    image_indices = np.arange(start_index, min(start_index + IMAGES_PER_SHARD, image_count)).repeat(REGIONS_PER_IMAGE)
    region_count = len(image_indices)
    scores = rng.random(region_count, np.float32)
    is_known = rng.random(region_count) < 0.1
    center_indices = np.where(
        is_known,
        rng.geometric(0.3, region_count) % KNOWN_CLASS_COUNT,
        rng.integers(KNOWN_CLASS_COUNT, CENTER_COUNT, region_count),
    )
    embedded_rows = np.flatnonzero(scores >= (MIN_LEAN_SCORE if is_lean else 0))
    noise = shared.noise_vectors[rng.integers(NOISE_VECTOR_COUNT, size=(2, len(embedded_rows)))].sum(axis=0)
    embeddings = np.zeros((region_count, EMBEDDING_DIM), np.float16)
    embeddings[embedded_rows] = shared.centers[center_indices[embedded_rows]] + noise
    known_probabilities = np.float32(0.9) * is_known
    box_features = shared.box_features[:region_count]
    regions = Regions(
        image_indices=image_indices,
        boxes=generate_boxes(rng, region_count),
        scores=scores,
        vote_counts=rng.integers(1, 12, region_count),
        truncated_side_counts=rng.integers(0, 2, region_count),
        known=KnownClassPredictions(
            classes=center_indices % KNOWN_CLASS_COUNT,
            probabilities=known_probabilities,
            scores=known_probabilities,
            prototype_z_scores=np.zeros(region_count, np.float32),
        ),
        regression_pairs=RegressionPairs(
            box_features=np.zeros_like(box_features) if is_lean else box_features,
            box_deltas=np.zeros((region_count, REGRESSION_PAIRS_PER_REGION * 4), np.float32),
        ),
        embeddings=embeddings,
    )
    directory.get_shard(shard_index).write(serialize_table(regions), ShardMetadata(row_count=region_count))


def write_extract_output(directory: Path, image_count: int, is_lean: bool) -> None:
    """Write the output of `extract`, unless it is already complete."""
    plan = build_synthetic_plan(directory, image_count, cluster_count=1)
    extract_directory = plan.directories["extract"]
    if extract_directory.is_complete():
        return
    shard_count = math.ceil(image_count / IMAGES_PER_SHARD)
    write_indexed_shard = functools.partial(write_shard, extract_directory, image_count, is_lean)
    map_in_threads(write_indexed_shard, range(shard_count), max_workers=SHARD_WRITER_THREAD_COUNT)
    extract_directory.mark_complete(ExtractResult(shard_count=shard_count))
    plan.run.write_record(RunRecord())


def measure_stage(directory: Path, image_count: int, cluster_count: int, stage_name: str) -> StageResult:
    """Run one stage, and return its result, which includes its time and memory."""
    plan = build_synthetic_plan(directory, image_count, cluster_count)
    stage = next(stage for stage in STAGES if stage.name == stage_name)
    if stage_name == "reduce":  # it needs the output of `detect`
        detect_directory = plan.directories["detect"]
        write_bytes(detect_directory.path / "detector" / METADATA_FILE_NAME, b"{}")
        detect_directory.mark_complete(DetectResult(shard_count=0))
    with open_executor(plan.settings.resources, storage_paths=[]) as executor:
        if stage_name == "train":
            executor.wait_for_workers(1, required_paths=[])  # starts Ray before the timer
        return run_stage(stage, plan, executor, ignore_progress)


def write_submission(directory: Path, image_count: int, cluster_count: int) -> None:
    """Write a ground truth and a submission in which half of the rows have an object's box, and the rest are random."""
    rng = np.random.default_rng(0)
    objects = write_ground_truth(directory / GROUND_TRUTH_FILE_NAME, image_count, rng)
    row_count = round(DEFAULT_SUBMISSION_ROW_COUNT * image_count / DEFAULT_IMAGE_COUNT)
    targets = objects[np.sort(rng.integers(len(objects), size=row_count))]
    boxes = np.where(rng.random((row_count, 1)) < 0.5, targets.boxes, generate_boxes(rng, row_count))
    clusters_per_class = max(1, cluster_count // CLASS_COUNT)
    cluster_ids = targets.class_indices + CLASS_COUNT * rng.integers(clusters_per_class, size=row_count)
    table = SubmissionTable(image_ids=targets.image_indices, boxes=boxes, cluster_ids=cluster_ids)
    write_submission_csv([table], DISCOVERY_COLUMNS, directory / SUBMISSION_FILE_NAME)


def measure_scoring(directory: Path) -> dict[str, float]:
    """Score the files of `write_submission`. Return the time, the memory and the scores."""
    from objdisc.evaluation.evaluator import score_files  # here, so that it adds to no stage's peak memory

    start_time = time.monotonic()
    scores = score_files(directory / SUBMISSION_FILE_NAME, directory / GROUND_TRUTH_FILE_NAME)
    return {"seconds": round(time.monotonic() - start_time, 1), "driver_gigabytes": get_peak_gigabytes(), **scores}


def main(
    directory: Annotated[Path, Argument(help="The directory for the synthetic files: 12 GB at the default size.")],
    parts: Annotated[list[str], Argument(help=f"Any of {', '.join(PARTS)}. train and reduce need cluster.")],
    image_count: Annotated[int, Option("--images")] = DEFAULT_IMAGE_COUNT,
    cluster_count: Annotated[int, Option("--clusters")] = 4000,
    is_lean: Annotated[
        bool, Option("--lean/--no-lean", help="Write shards that compress to a sixth. They invalidate train's time.")
    ] = False,
) -> None:
    """Run each part in a new process, and print its name and its result as JSON."""
    unknown_parts = set(parts).difference(PARTS)
    if unknown_parts:
        raise typer.BadParameter(f"parts must be among {', '.join(PARTS)}, got {min(unknown_parts)!r}")
    directory = directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    for part in parts:
        if part == "score":
            run_in_new_process(write_submission, directory, image_count, cluster_count)
            result = run_in_new_process(measure_scoring, directory)
        else:
            run_in_new_process(write_extract_output, directory, image_count, is_lean)
            result = run_in_new_process(measure_stage, directory, image_count, cluster_count, part).to_json()
        print(part, json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
