"""`selfcheck`: hides some labeled classes from training, and measures whether discovery recovers them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from objdisc.config import Settings
from objdisc.data.annotations import AnnotatedImage, list_class_names
from objdisc.data.formats.coco import write_coco
from objdisc.data.formats.image_sizes import measure_images
from objdisc.errors import InputError
from objdisc.evaluation.evaluator import EvaluationResult
from objdisc.evaluation.matching import MIN_IMAGES_PER_CLUSTER
from objdisc.pipeline.planner import assign_stage_keys, build_plan_from_images
from objdisc.pipeline.runner import execute_plan
from objdisc.progress import ProgressReporter
from objdisc.run_store.inputs import InputReader, RunInputs
from objdisc.storage.paths import StoragePath
from objdisc.workflows.discover import open_output_directory
from objdisc.workflows.update import rewrite_report


@dataclass(frozen=True)
class HoldoutSplit:
    training_images: list[AnnotatedImage]  # without the hidden classes' boxes
    evaluation_images: list[AnnotatedImage]
    hidden_class_names: list[str]


def run_selfcheck(
    labels_path: StoragePath,
    hidden_class_names: Sequence[str] | None,
    settings: Settings,
    output_path: StoragePath,
    reporter: ProgressReporter,
) -> EvaluationResult:
    """Train on one half of the labeled images, discover in the other half, and score that against its labels."""
    run = open_output_directory(output_path)
    if run.read_record().inputs.images:
        raise InputError(f"{output_path} contains a run, which a selfcheck would replace; choose another --out")
    inputs = RunInputs(labeled=labels_path)
    catalog = run.read_catalog([])
    reader = InputReader(inputs, settings.limit, catalog)
    split = split_holdout_classes(reader.read_labeled_images(), hidden_class_names, settings.seed)
    images = [replace(image.record, id=str(index)) for index, image in enumerate(split.evaluation_images)]
    plan = build_plan_from_images(inputs, settings, run, split.training_images, images, heldout_images=[])
    plan = assign_stage_keys(replace(plan, catalog=catalog, input_problems=reader.problems))
    execute_plan(run, lambda: plan, reporter)
    _write_ground_truth(split.evaluation_images, run.path / "truth")
    known_names = [name for name in list_class_names(split.evaluation_images) if name not in split.hidden_class_names]
    return rewrite_report(run.path, reporter, run.path / "truth/coco.json", known_names)[0]


def split_holdout_classes(
    images: Sequence[AnnotatedImage], hidden_class_names: Sequence[str] | None, seed: int
) -> HoldoutSplit:
    """Split `images` into random halves. By default, every third of the frequent classes is hidden."""
    shuffled_images = random.Random(seed).sample(images, len(images))
    evaluation_images = shuffled_images[1::2]
    image_counts = Counter(name for image in evaluation_images for name in list_class_names([image]))
    frequent_names = [name for name, count in image_counts.most_common() if count >= MIN_IMAGES_PER_CLUSTER]
    hidden_names = frequent_names[1::3] if hidden_class_names is None else [name.strip() for name in hidden_class_names]
    unknown_names = set(hidden_names) - set(list_class_names(images))
    if unknown_names:
        raise InputError(f"the labels have no class named {min(unknown_names)!r}")
    if not hidden_names or set(hidden_names) - set(frequent_names):
        raise InputError(
            f"a selfcheck needs a class to keep, and one to hide that is in {MIN_IMAGES_PER_CLUSTER} images of the "
            f"half that it discovers in; those that are: {', '.join(frequent_names) or 'none'}"
        )
    training_images = []
    for image in shuffled_images[::2]:
        annotations = tuple(annotation for annotation in image.annotations if annotation.name not in hidden_names)
        if annotations:
            training_images.append(replace(image, annotations=annotations))
    if not training_images:
        raise InputError("--hide leaves no class to train on")
    return HoldoutSplit(training_images, evaluation_images, hidden_names)


def _write_ground_truth(images: Sequence[AnnotatedImage], directory: StoragePath) -> None:
    class_names = list_class_names(images)
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    indices = {image.record: index for index, image in enumerate(images)}
    converted = [
        item.to_exported_image(indices[item.image.record], str(indices[item.image.record]), class_ids)
        for item in measure_images(images).images
    ]
    write_coco(
        converted, dict(enumerate(class_names)), directory, description="The given labels of a selfcheck's images"
    )
