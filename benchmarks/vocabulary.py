"""Measures open-vocabulary detection. docs/results.md has the commands and the results."""

import random
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
import typer

from benchmarks.timing import OBJDISC_COMMAND, time_call
from objdisc import Detections, Example, Finder
from objdisc.backends.devices import get_default_device
from objdisc.config import OWL_VIT
from objdisc.data.formats.readers import read_annotations
from objdisc.data.formats.submission import DETECTION_COLUMNS, SubmissionTable, read_submission_csv
from objdisc.data.images import ImageRecord
from objdisc.data.sources import list_images
from objdisc.evaluation.average_precision import compute_detection_metrics
from objdisc.evaluation.discovery_metrics import MIN_RECOVERY_PURITY
from objdisc.evaluation.evaluator import evaluate_run
from objdisc.evaluation.ground_truth import GroundTruth
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.prompts import Prompt, load_default_vocabulary, parse_prompts
from objdisc.review.suggestions import Suggestions
from objdisc.run_store.completed_run import CompletedRun
from objdisc.structures.boxes import compute_areas

PLAIN_LOOP_SCORE_THRESHOLD = 0.01
EXAMPLE_COUNTS = (0, 1, 5)  # per class; with 0, the prompt is the class name

app = typer.Typer(add_completion=False)


@app.command("find")
def measure_find(image_directory: Path, truth_path: Path, plain_count: int = 16) -> None:
    """Print the speed, with start-up, and the mAP50 of `objdisc find` with the ground truth's class names."""
    ground_truth = GroundTruth.read(truth_path)
    images = list_images(image_directory)
    plain_rate = _measure_plain_loop_rate(images[: plain_count + 1], ground_truth.class_names)
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "detections.csv")
        text_options = [f"--text={name}" for name in ground_truth.class_names]
        command = [*OBJDISC_COMMAND, "find", str(image_directory), *text_options, "--out", str(output_path)]
        find_rate = len(images) / time_call(lambda: subprocess.run(command, check=True))
        table = read_submission_csv(output_path, DETECTION_COLUMNS)
    print(f"plain loop {plain_rate:.2f} images/s; find {find_rate:.2f}, {find_rate / plain_rate:.1f}x")
    print(f"mAP50 {_compute_map50(table, ground_truth.class_names, ground_truth):.1f}")


@app.command("query")
def measure_query(image_directory: Path, truth_path: Path, index_directory: Path, labeled_path: Path) -> None:
    """Print the time of a new query on an index, and the mAP50 of the labeled classes by name and by example."""
    finder = Finder("warm-up")
    ground_truth = GroundTruth.read(truth_path)
    start_time = time.monotonic()
    embeddings = finder.embed(image_directory, index_directory)
    print(f"{len(embeddings)} images loaded in {time.monotonic() - start_time:.1f} s")
    for texts in (["zebra"], ground_truth.class_names):
        start_time = time.monotonic()
        finder.asking(*texts).search(embeddings)
        print(f"{len(texts)} names: {time.monotonic() - start_time:.2f} s")

    examples_by_class = _collect_examples(labeled_path)
    for example_count in EXAMPLE_COUNTS:
        prompts: list[Prompt] = []
        for name, examples in examples_by_class.items():
            prompts += examples[:example_count] or [name]
        class_finder = finder.asking(*prompts)
        table = _build_submission_table(class_finder.search(embeddings, threshold=0))
        map50 = _compute_map50(table, class_finder.names, ground_truth, evaluated_names=class_finder.names)
        print(f"{example_count or 'no'} examples per class: mAP50 {map50:.1f}")


@app.command("names")
def evaluate_names(run_path: Path, truth_path: Path) -> None:
    """Print how often `objdisc name` suggested a pure cluster's majority class, or a synonym of it."""
    run = CompletedRun.load(run_path)
    suggestions = Suggestions.read(run_path, run.cluster_result.clustering_history)
    if suggestions is None:
        raise typer.BadParameter(f"{run_path} has no suggestions for its clusters; run `objdisc name {run_path}`")
    synonyms = {prompts.name: prompts.texts for prompts in parse_prompts(load_default_vocabulary())}
    cluster_labels = evaluate_run("", run.discovery_table, GroundTruth.read(truth_path), []).cluster_labels
    pure_clusters = [
        (suggestions.clusters[cluster_id], label.class_name)
        for cluster_id, label in cluster_labels.items()
        if label.purity >= MIN_RECOVERY_PURITY
    ]
    errors = [
        f"{suggestion.name} for {class_name}"
        for suggestion, class_name in pure_clusters
        if suggestion.is_confident and class_name not in synonyms[suggestion.name]
    ]
    low_confidence_count = sum(not suggestion.is_confident for suggestion, _ in pure_clusters)
    correct_count = len(pure_clusters) - len(errors) - low_confidence_count
    print(
        f"{correct_count} of {len(pure_clusters)} correct, {low_confidence_count} low-confidence; "
        f"incorrect: {', '.join(errors)}"
    )


@app.command("student")
def evaluate_student(run_path: Path, truth_path: Path) -> None:
    """Print the mAP50 of a detector from `objdisc teach --heldout`."""
    table = read_submission_csv(run_path / "detection.csv", DETECTION_COLUMNS)
    cluster_names = CompletedRun.load(run_path).detector_metadata.cluster_names
    print(f"mAP50 {_compute_map50(table, cluster_names, GroundTruth.read(truth_path)):.1f}")


def _compute_map50(
    table: SubmissionTable,
    cluster_names: Sequence[str | None],
    ground_truth: GroundTruth,
    evaluated_names: Sequence[str] | None = None,
) -> float:
    """Return the mAP50 in percent, over `evaluated_names` or else all classes. Names may have VOC's spelling."""
    class_name_by_cluster = {
        cluster_id: ground_truth.class_names[ground_truth.get_known_mask([name]).argmax()]
        for cluster_id, name in enumerate(cluster_names)
        if name
    }
    evaluated_mask = ground_truth.get_known_mask(evaluated_names or ground_truth.class_names)
    return 100 * compute_detection_metrics(table, class_name_by_cluster, ground_truth, evaluated_mask)["map50_known"]


@torch.no_grad()
def _measure_plain_loop_rate(images: Sequence[ImageRecord], class_names: Sequence[str]) -> float:
    """Return the images per second of transformers' documented loop in float32, without loading and the first image."""
    checkpoint = PretrainedCheckpoint(OWL_VIT)
    processor = checkpoint.load(transformers.OwlViTProcessor)
    model = checkpoint.load(transformers.OwlViTForObjectDetection).to(get_default_device())
    texts = [[f"a photo of a {name}" for name in class_names]]
    end_times = []
    for record in images:
        image = record.read()
        outputs = model(**processor(text=texts, images=image, return_tensors="pt").to(model.device))
        processor.post_process_grounded_object_detection(outputs, PLAIN_LOOP_SCORE_THRESHOLD, [image.size[::-1]])
        end_times.append(time.monotonic())
    return (len(end_times) - 1) / (end_times[-1] - end_times[0])


def _collect_examples(labeled_path: Path) -> dict[str, list[Example]]:
    """Return the largest object of each labeled image, by class name, in a seeded random order."""
    labeled_images = read_annotations(labeled_path).images
    examples_by_class = defaultdict(list)
    for image in random.Random(0).sample(labeled_images, len(labeled_images)):
        areas = compute_areas(np.array([annotation.box for annotation in image.annotations]))
        largest = image.annotations[areas.argmax()]
        examples_by_class[largest.name].append(Example(largest.name, image.record.path, largest.box))
    return examples_by_class


def _build_submission_table(detections_by_image: Mapping[str, Detections]) -> SubmissionTable:
    tables = [
        SubmissionTable(
            image_ids=np.full(len(detections), image_id, dtype=object),
            boxes=detections.boxes,
            cluster_ids=detections.clusters,
            scores=detections.scores,
        )
        for image_id, detections in detections_by_image.items()
    ]
    return SubmissionTable.concatenate(tables)


if __name__ == "__main__":
    app()
