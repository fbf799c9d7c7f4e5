"""`run --estimate`: extrapolates a run's time, memory and disk use from a run on a sample."""

import math
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from objdisc.backends.eager import build_backend
from objdisc.clustering.algorithm import compute_region_budget
from objdisc.config import Settings, resolve_settings
from objdisc.data.mosaics import ASPECT_RATIO
from objdisc.errors import InputError
from objdisc.execution.base import IMAGES_PER_SHARD, Executor
from objdisc.execution.build import open_executor
from objdisc.models.backbone import load_frozen_backbone
from objdisc.models.weights import find_packaged_checkpoint
from objdisc.pipeline.plan import Plan
from objdisc.pipeline.planner import build_plan
from objdisc.pipeline.runner import run_stage
from objdisc.pipeline.stage import Stage
from objdisc.pipeline.stages import STAGES
from objdisc.pipeline.stages.base import BaseStage, compute_schedule
from objdisc.pipeline.stages.detect import DetectStage
from objdisc.pipeline.stages.extract import count_self_training_rounds
from objdisc.progress import ProgressReporter, ignore_progress
from objdisc.report.previews import MAX_FULL_SIZE_COUNT, MAX_PREVIEW_COUNT, write_previews
from objdisc.report.summary import build_report_summary
from objdisc.run_store.clusters import ClusterStore
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.images import RunImages
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import BaseResult, ExtractResult, RunRecord, StageResult
from objdisc.storage.artifacts import DIRECTORY_MARKER_NAME
from objdisc.storage.files import list_files, remove_directory
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import read_json_or_empty
from objdisc.training.known_classes import select_training_indices

SAMPLE_STEPS_PER_EPOCH = 20
SAMPLE_EPOCHS = 3
SAMPLE_SHARDS_PER_GPU = 16  # a CPU worker gets one

# Fitted to benchmarks/scale.py. Memory grows quickly until the stages' samples are full, and slowly after that.
DRIVER_BYTES_PER_SAMPLED_REGION = 12_000
DRIVER_BYTES_PER_REGION = 400
MAX_SAMPLED_REGIONS = 50_000
WORKER_BYTES_PER_EXAMPLE = 28_000
MAX_EXAMPLES_PER_WORKER = 90_000
TEMPORARY_BYTES_PER_REGION = 1032


@dataclass(frozen=True)
class ResourceEstimate:
    seconds: dict[str, float]  # by stage, and for the report
    worker_count: int
    driver_gigabytes: float
    worker_gigabytes: float
    run_directory_gigabytes: float
    temporary_gigabytes: float


@dataclass(frozen=True)
class _Measurement:
    """One stage on the sample."""

    result: StageResult
    progress_times: dict[int, float]  # when each amount of completed work was reported
    files: list[StoragePath]


def estimate_resources(
    inputs: RunInputs, settings: Settings, output_path: StoragePath, reporter: ProgressReporter
) -> ResourceEstimate:
    """Run every stage on a sample, in a temporary subdirectory of `output_path`, and extrapolate to the full run."""
    run = RunDirectory(output_path.resolve() / f".estimate-{uuid.uuid4().hex}")
    plan = build_plan(inputs, settings, run)
    try:
        run.write_record(RunRecord())
        with open_executor(settings.resources, plan.get_storage_paths()) as executor:
            return _estimate_plan(plan, executor, reporter)
    finally:
        remove_directory(run.path)


def _estimate_plan(plan: Plan, executor: Executor, reporter: ProgressReporter) -> ResourceEstimate:
    shard_count = math.ceil(len(plan.images) / IMAGES_PER_SHARD)
    pool = executor.wait_for_workers(shard_count, plan.get_required_paths(plan.images))
    worker_count = plan.settings.resources.gpus or pool.worker_count
    shards_per_worker = SAMPLE_SHARDS_PER_GPU if pool.gpus_per_worker else 1
    sample = _build_sample_plan(plan, pool.worker_count * shards_per_worker * IMAGES_PER_SHARD)
    measurements = {}
    for stage in STAGES:
        sample = sample.resolve_directories()
        measurements[stage.name] = _measure_stage(stage, sample, executor, reporter)
        if isinstance(stage, BaseStage) and sample.trains_generator:
            # The briefly trained generator finds too few regions, so a packaged one replaces it if there is one.
            with suppress(InputError):
                find_packaged_checkpoint(sample.extractor_spec.backbone)
                run_stage(stage, replace(sample, labeled_images=[]), executor, ignore_progress)

    image_scale = len(plan.images) / len(sample.images)
    scales = dict.fromkeys(measurements, image_scale)
    scales["detect"] = len(plan.heldout_images) / max(1, len(sample.heldout_images))
    if plan.settings.proposals.type == "open_vocabulary":
        scales["base"] = _count_training_images(plan) / max(1, _count_training_images(sample))
    seconds = {name: _scale_seconds(measurements[name], scale, worker_count) for name, scale in scales.items()}
    seconds["report"], report_bytes = _estimate_report(sample, image_scale, plan.settings.cluster.count, reporter)
    cache_bytes = 0.0
    if plan.trains_generator:
        seconds["base"], self_training_seconds, cache_bytes = _estimate_training(plan, measurements["base"])
        seconds["extract"] += self_training_seconds

    region_count = min(
        sample.directories["extract"].read_metadata(ExtractResult).row_count * image_scale,
        compute_region_budget(plan.settings.cluster, len(plan.images)) or math.inf,
    )
    driver_bytes = DRIVER_BYTES_PER_SAMPLED_REGION * min(region_count, MAX_SAMPLED_REGIONS)
    driver_bytes += DRIVER_BYTES_PER_REGION * region_count
    example_count = ClusterStore(sample.directories["cluster"]).read_result().row_count * image_scale
    worker_gigabytes = {name: measurement.result.worker_gigabytes for name, measurement in measurements.items()}
    # The sample's few heads may have been trained without a worker.
    worker_gigabytes["train"] = worker_gigabytes["train"] or worker_gigabytes["extract"]
    worker_gigabytes["train"] += WORKER_BYTES_PER_EXAMPLE * min(example_count, MAX_EXAMPLES_PER_WORKER) / 1e9
    stored_bytes = {name: _scale_bytes(measurements[name].files, scale) for name, scale in scales.items()}
    return ResourceEstimate(
        seconds=seconds,
        worker_count=worker_count,
        driver_gigabytes=measurements["reduce"].result.driver_gigabytes + driver_bytes / 1e9,
        worker_gigabytes=max(worker_gigabytes.values()),
        # The outputs of `reduce` are stored twice.
        run_directory_gigabytes=(report_bytes + sum(stored_bytes.values()) + stored_bytes["reduce"]) / 1e9,
        temporary_gigabytes=max(cache_bytes, TEMPORARY_BYTES_PER_REGION * region_count) / 1e9,
    )


def _build_sample_plan(plan: Plan, images_per_round: int) -> Plan:
    overrides = {
        "base": {"views_per_image": 1, "epochs": 1, "min_steps": SAMPLE_STEPS_PER_EPOCH * SAMPLE_EPOCHS},
        "self_training": {"rounds": 0},
        "cluster": {"count": None},
        "train": {"full_clusters": []},
        "resources": {"cache": None},
    }
    labeled_count = SAMPLE_STEPS_PER_EPOCH * plan.settings.base.batch_size if plan.labeled_images else 0
    return replace(
        plan,
        settings=resolve_settings(plan.settings.model_dump(), overrides),
        labeled_images=_resample(plan.labeled_images, labeled_count),
        images=_resample(plan.images, min(len(plan.images), 2 * images_per_round)),
        heldout_images=_resample(plan.heldout_images, min(len(plan.heldout_images), images_per_round)),
    )


def _count_training_images(plan: Plan) -> int:
    return len(select_training_indices(plan.labeled_images, plan.settings.base.images_per_class, plan.settings.seed))


def _resample[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return exactly `count` evenly spaced items, with repetitions if necessary."""
    return [items[index * len(items) // count] for index in range(count)]


def _measure_stage(stage: Stage, sample: Plan, executor: Executor, reporter: ProgressReporter) -> _Measurement:
    progress_times = {}
    with reporter.track_task(stage.name) as show_progress:

        def record_time(completed: int, total: int, /, **metrics: float) -> None:
            progress_times[completed] = time.monotonic()
            show_progress(completed, total)

        result = run_stage(stage, sample, executor, record_time)
    directories = [sample.directories[stage.name]]
    if isinstance(stage, DetectStage):
        directories.append(stage.get_regions_directory(sample))
    files = [path for directory in directories for path in list_files(directory.path).values()]
    return _Measurement(result, progress_times, files)


def _scale_seconds(measurement: _Measurement, scale: float, worker_count: int) -> float:
    """The time that the artifacts' markers record grows with the images, and the rest is start-up time."""
    result = measurement.result
    marker_paths = (path for path in measurement.files if path.suffix == ".json" and path.name != DIRECTORY_MARKER_NAME)
    busy_seconds: float = sum(read_json_or_empty(path).get("seconds", 0) for path in marker_paths)
    if not busy_seconds:
        return result.seconds * max(scale, 1)
    return result.seconds - busy_seconds / max(1, result.worker_count) + busy_seconds * scale / worker_count


def _scale_bytes(files: Sequence[StoragePath], scale: float) -> float:
    """Tables grow with the number of images, and heads with its square root."""

    def get_growth(path: StoragePath) -> float:
        if path.suffix in (".parquet", ".csv", ".zip"):
            return scale
        return math.sqrt(scale) if "heads" in path.name else 1

    return sum(path.stat().st_size * get_growth(path) for path in files)


def _estimate_training(plan: Plan, measurement: _Measurement) -> tuple[float, float, float]:
    """Return the seconds of `base`, the seconds of self-training, and the bytes of cached features."""
    settings = plan.settings
    times = measurement.progress_times
    epoch_steps = SAMPLE_STEPS_PER_EPOCH
    sample_steps = epoch_steps * SAMPLE_EPOCHS
    # The first epoch runs the backbone, and the others read its cached features.
    uncached_step_seconds = (times[epoch_steps] - times[epoch_steps // 2]) / (epoch_steps // 2)
    cached_step_seconds = (times[sample_steps] - times[epoch_steps]) / (sample_steps - epoch_steps)
    backbone_seconds = uncached_step_seconds - cached_step_seconds

    mosaic_count, step_count = compute_schedule(settings.base, len(plan.labeled_images))
    patch_count = settings.backbone.max_grid_size**2 * min(ASPECT_RATIO) / max(ASPECT_RATIO)
    backbone = load_frozen_backbone(plan.extractor_spec.backbone, build_backend(torch.device("cpu")))
    feature_bytes = mosaic_count * patch_count * sum(backbone.out_channels) * 2  # float16
    cache_bytes = min(feature_bytes, settings.resources.cache_gigabytes * 1e9)
    cached_step_count = max(0, step_count - mosaic_count / settings.base.batch_size) * cache_bytes / feature_bytes
    base_seconds = measurement.result.seconds + (step_count - sample_steps) * cached_step_seconds
    base_seconds += (step_count - cached_step_count - epoch_steps) * backbone_seconds

    round_count = count_self_training_rounds(plan)
    backbone_passes = (settings.self_training.images + settings.self_training.steps) * bool(round_count)
    generator_passes = (settings.self_training.images + 2 * settings.self_training.steps) * round_count
    self_training_seconds = backbone_passes * backbone_seconds + generator_passes * cached_step_seconds
    return base_seconds, self_training_seconds / settings.base.batch_size, cache_bytes


def _estimate_report(
    sample: Plan, image_scale: float, cluster_count: int | None, reporter: ProgressReporter
) -> tuple[float, float]:
    """Return the seconds and the bytes. Sprite sheets grow with the clusters, and those with the root of the images."""
    directory = sample.run.path / "report"
    clusters = ClusterStore(sample.directories["cluster"])
    class_names = sample.directories["base"].read_metadata(BaseResult).class_names
    start_time = time.monotonic()
    with reporter.track_task("report") as progress:
        build_report_summary(clusters, RunImages(sample.images, sample.image_changes), class_names, directory, progress)
    seconds = time.monotonic() - start_time
    growth = cluster_count / clusters.read_result().cluster_count if cluster_count else math.sqrt(image_scale)
    byte_count = sum(path.stat().st_size for path in list_files(directory).values())

    # The previews grow with the images, up to their limits.
    start_time = time.monotonic()
    with reporter.track_task("previews") as progress:
        write_previews(dict(enumerate(sample.images)), directory / "previews", progress)
    preview_seconds = (time.monotonic() - start_time) * min(image_scale, MAX_PREVIEW_COUNT / len(sample.images))
    preview_bytes = sum(path.stat().st_size for path in list_files(directory / "previews").values())
    preview_growth = min(image_scale, MAX_FULL_SIZE_COUNT / len(sample.images))
    return seconds * growth + preview_seconds, byte_count * growth + preview_bytes * preview_growth
