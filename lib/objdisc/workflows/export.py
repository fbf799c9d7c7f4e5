"""`export`: a run's regions as data sets, and its detector as a self-contained directory or an ONNX file."""

import importlib.util
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from objdisc.config import DINO_RESNET
from objdisc.data.annotations import ExportedImage
from objdisc.data.class_names import OutputClasses
from objdisc.data.formats.datasets import DATASET_WRITERS, export_image, make_unique_stems
from objdisc.data.image_ids import get_integer_ids
from objdisc.data.images import ImageRecord
from objdisc.data.sources import mark_as_generated
from objdisc.data.splits import select_validation_images
from objdisc.errors import InputError
from objdisc.inference.cluster_names import get_reported_names
from objdisc.inference.metadata import (
    BACKBONE_FILE_STEM,
    DEFAULT_SCORE_THRESHOLDS,
    EMBEDDER_BACKBONE_FILE_STEM,
    GENERATOR_FILE_NAME,
    HEADS_FILE_NAME,
    PROJECTION_FILE_NAME,
    PROPOSAL_MODEL_DIRECTORY_NAME,
    BackboneMetadata,
    DetectorMetadata,
    get_full_cluster_file_name,
)
from objdisc.models.baked_vocabulary import get_public_model_name
from objdisc.models.open_vocabulary.checkpoint import OWLV2_TYPE, PretrainedCheckpoint
from objdisc.models.weights import get_backbone_license, resolve_weights_path
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.images import RunImages
from objdisc.storage.files import DECODE_THREAD_COUNT, copy_path, map_in_threads, write_bytes
from objdisc.storage.output_directories import create_output_directory
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array, group_indices
from objdisc.workflows.stored_regions import MISSING_REGIONS_REASON, read_region_scores

EXPORT_FORMATS = (*DATASET_WRITERS, "detector", "onnx")
DEFAULT_FORMATS = (*DATASET_WRITERS, "detector")
DEFAULT_VALIDATION_FRACTION = 0.2
OWL_TERMS = "That model's. Google's OWL-ViT and OWLv2 are Apache-2.0 (https://www.apache.org/licenses/LICENSE-2.0)"
ONNX_VERIFICATION_IMAGE_COUNT = 3
MAX_ONNX_BACKBONE_BYTES = 2 * 10**9  # protobuf's limit, less room for the heads


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """How the regions become data sets."""

    class_order: Sequence[str] | None = None  # None makes each cluster a class
    min_score: float = 0
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION

    def __post_init__(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise InputError(f"--min-score must be from 0 to 1, got {self.min_score}")
        if not 0 <= self.validation_fraction < 1:
            raise InputError(f"--val-fraction must be at least 0 and below 1, got {self.validation_fraction}")


@dataclass(frozen=True)
class ExportSummary:
    """What an export lacks."""

    missing_image_ids: list[str]  # their regions are omitted, because their files were deleted or edited
    unmatched_class_names: list[str]  # those of `DatasetOptions.class_order` that no cluster has


def export_run(
    run: CompletedRun,
    output_directory: StoragePath,
    formats: Collection[str],
    cluster_ids: Sequence[int] | None,
    options: DatasetOptions | None = None,
) -> ExportSummary:
    """Write `formats` into a new or empty directory, for `cluster_ids` or else for all reported clusters.

    The directory appears complete or not at all.
    """
    if not formats or set(formats) - set(EXPORT_FORMATS):
        raise InputError(f"--format takes {', '.join(EXPORT_FORMATS)}; got {','.join(formats)!r}")
    options = options or DatasetOptions()
    metadata = _select_clusters(run.detector_metadata, cluster_ids)
    classes = OutputClasses.from_clusters(get_reported_names(metadata), options.class_order)
    metadata = _select_clusters(metadata, list(classes.category_ids))
    needs_images = set(formats) != {"detector"}
    located = run.locate_images() if needs_images else run.recorded_images
    with create_output_directory(output_directory) as directory:
        if "onnx" in formats:  # first, because it may be refused
            _write_onnx(run, located, metadata, directory)
        dataset_writers = [write for name, write in DATASET_WRITERS.items() if name in formats]
        if dataset_writers:
            images = _export_images(run, located, classes, options, directory)
            for write_dataset in dataset_writers:
                write_dataset(images, classes.names, directory)
        if "detector" in formats:
            _write_detector(run, metadata, directory / "detector")
    is_omitted = ~np.isin(run.image_indices, [*located.available_images])
    missing_image_ids = [*dict.fromkeys(run.discovery_table.image_ids[is_omitted])] if needs_images else []
    return ExportSummary(missing_image_ids, classes.unmatched_names)


def _select_clusters(metadata: DetectorMetadata, cluster_ids: Sequence[int] | None) -> DetectorMetadata:
    """Return a copy of `metadata` that reports only `cluster_ids`."""
    thresholds = {
        cluster_id: metadata.thresholds.get(cluster_id, DEFAULT_SCORE_THRESHOLDS[metadata.proposals.type])
        for cluster_id in cluster_ids or metadata.thresholds
    }
    full_clusters = [index for index in metadata.full_clusters if metadata.resolve_merged_id(index) in thresholds]
    return metadata.model_copy(update={"thresholds": thresholds, "full_clusters": full_clusters}, deep=True)


def _export_images(
    run: CompletedRun,
    located: RunImages,
    classes: OutputClasses,
    options: DatasetOptions,
    output_directory: StoragePath,
) -> list[ExportedImage]:
    """Copy the available images that have a selected region, and return them with those regions."""
    table = run.discovery_table
    images = located.available_images
    scores = read_region_scores(run)
    is_selected = _compute_region_mask(run, images, list(classes.category_ids))
    if not is_selected.any():
        raise InputError("the run has no region of these clusters in its available images")
    if options.min_score:
        is_selected[is_selected] = _compute_score_mask(scores[is_selected], options.min_score)
    rows_by_image = _group_rows_by_image(run, is_selected)
    category_ids = {
        index: [classes.category_ids[cluster_id] for cluster_id in table.cluster_ids[rows].tolist()]
        for index, rows in rows_by_image.items()
    }
    validation_indices = select_validation_images(images, category_ids, options.validation_fraction)
    integer_ids = get_integer_ids(located.images)
    stems = dict(zip(images, make_unique_stems([*images.values()]), strict=True))
    mark_as_generated(output_directory)

    def copy_image(index: int) -> ExportedImage:
        suffix, size = export_image(images[index], output_directory, stems[index])
        return ExportedImage(
            id=integer_ids[index],
            stem=stems[index],
            suffix=suffix,
            size=size,
            boxes=table.boxes[rows_by_image[index]],
            class_ids=category_ids[index],
            scores=scores[rows_by_image[index]],
            is_validation=index in validation_indices,
        )

    return map_in_threads(copy_image, rows_by_image, DECODE_THREAD_COUNT)


def _compute_region_mask(run: CompletedRun, image_indices: Collection[int], cluster_ids: list[int]) -> Array:
    """Return the mask of the rows of `discovery.csv` that belong to `cluster_ids` and to one of the images."""
    return np.isin(run.discovery_table.cluster_ids, cluster_ids) & np.isin(run.image_indices, [*image_indices])


def _compute_score_mask(scores: Array, min_score: float) -> Array:
    if np.isnan(scores).any():
        raise InputError(f"--min-score needs every region's score, but {MISSING_REGIONS_REASON}")
    if scores.max() < min_score:
        raise InputError(f"no region reaches --min-score {min_score}; the highest score is {scores.max()}")
    return scores >= min_score


def _group_rows_by_image(run: CompletedRun, is_selected: Array) -> dict[int, Array]:
    """Return the selected rows of `discovery.csv`, for each image that has any."""
    selected_rows = np.flatnonzero(is_selected)
    return {index: selected_rows[rows] for index, rows in group_indices(run.image_indices[selected_rows])}


def _write_detector(run: CompletedRun, metadata: DetectorMetadata, output_directory: StoragePath) -> None:
    backbones: dict[str, BackboneMetadata] = {BACKBONE_FILE_STEM: metadata}
    if metadata.embedder.backbone:
        backbones[EMBEDDER_BACKBONE_FILE_STEM] = metadata.embedder.backbone
    for file_stem, backbone in backbones.items():
        weights_path = backbone.to_backbone_spec(run.detector_directory).verify_weights()
        backbone.backbone_file = backbone.backbone_file or f"{file_stem}.safetensors"
        copy_path(weights_path, output_directory / backbone.backbone_file)
    if metadata.proposals.type == "open_vocabulary":
        _write_proposal_model(run, metadata, output_directory)
    full_cluster_files = map(get_full_cluster_file_name, metadata.full_clusters)
    for file_name in (GENERATOR_FILE_NAME, PROJECTION_FILE_NAME, HEADS_FILE_NAME, *full_cluster_files):
        copy_path(run.detector_directory / file_name, output_directory / file_name)
    backbone_labels = [f"`{backbone.backbone_file}`" for backbone in backbones.values()]
    licenses = _format_licenses(run, backbone_labels, f"`{GENERATOR_FILE_NAME}`", f"`{PROPOSAL_MODEL_DIRECTORY_NAME}/`")
    if metadata.full_clusters:
        licenses += "\n`full-*.safetensors` are fine-tuned copies of the first two.\n"
    write_bytes(output_directory / "LICENCES.md", licenses.encode())
    metadata.write(output_directory)


def _write_proposal_model(run: CompletedRun, metadata: DetectorMetadata, output_directory: StoragePath) -> None:
    """Copy the image encoder of the `open_vocabulary` generator, and make `metadata` refer to the copy."""
    import torch

    from objdisc.backends.eager import build_backend
    from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder

    spec = metadata.to_extractor_spec(run.detector_directory)
    checkpoint = PretrainedCheckpoint(spec.proposals.model)
    checkpoint.verify_digest(spec.proposal_model_digest)
    encoder = OwlImageEncoder(checkpoint, build_backend(torch.device("cpu")))
    metadata.proposals.model_digest = encoder.save(output_directory / PROPOSAL_MODEL_DIRECTORY_NAME)
    metadata.proposals.model_directory = PROPOSAL_MODEL_DIRECTORY_NAME
    metadata.proposals.model_name = get_public_model_name(checkpoint.name)


def _write_onnx(
    run: CompletedRun, located: RunImages, metadata: DetectorMetadata, output_directory: StoragePath
) -> None:
    limitation = _find_onnx_limitation(metadata, run.detector_directory)
    if limitation:
        raise InputError(f"cannot export ONNX: {limitation}")
    images = _select_verification_images(run, located, list(metadata.thresholds))
    from objdisc.inference.onnx.verification import export_and_verify

    content = export_and_verify(run.detector_directory, metadata, [image.read() for image in images])
    backbone_labels = ["The backbone in `detector.onnx`", "Its embedder's backbone"]
    licenses = _format_licenses(run, backbone_labels, "Its proposal generator", "Its image encoder")
    write_bytes(output_directory / "LICENCES.md", licenses.encode())
    write_bytes(output_directory / "detector.onnx", content)


def _find_onnx_limitation(metadata: DetectorMetadata, detector_directory: StoragePath) -> str | None:
    """Return the reason why the detector cannot be exported to ONNX, if there is one."""
    spec = metadata.to_extractor_spec(detector_directory)
    backbones = [backbone.settings for backbone in spec.backbones]
    if spec.proposal_model_digest and PretrainedCheckpoint(spec.proposals.model).model_type == OWLV2_TYPE:
        return "proposals.model is an OWLv2, and only OWL-ViT can be exported"
    if metadata.class_aware:
        return "the detector is class-aware, as the baseline preset's is"
    if any(backbone.name == DINO_RESNET for backbone in backbones):
        return f"the backbone is {DINO_RESNET}, and only ViTs can be exported"
    if metadata.full_clusters:
        cluster_ids = ",".join(map(str, sorted(set(map(metadata.resolve_merged_id, metadata.full_clusters)))))
        return f"train.full_clusters gave clusters their own networks; leave {cluster_ids} out with --clusters"
    if sum(resolve_weights_path(backbone).stat().st_size for backbone in backbones) > MAX_ONNX_BACKBONE_BYTES:
        return (
            f"an ONNX file is limited to 2 GB, and {' with '.join(backbone.name for backbone in backbones)} is larger"
        )
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return "it needs two more packages; run `pip install onnx onnxruntime`"
    return None


def _select_verification_images(run: CompletedRun, located: RunImages, cluster_ids: list[int]) -> list[ImageRecord]:
    """Return the available images with the most regions of `cluster_ids`."""
    rows_by_image = _group_rows_by_image(run, _compute_region_mask(run, located.available_images, cluster_ids))
    if not rows_by_image:
        raise InputError("cannot export ONNX: the run has no region of these clusters to check the file on")
    indices = sorted(rows_by_image, key=lambda index: -len(rows_by_image[index]))
    return [located.images[index] for index in indices[:ONNX_VERIFICATION_IMAGE_COUNT]]


def _format_licenses(
    run: CompletedRun, backbone_labels: Sequence[str], generator_label: str, encoder_label: str
) -> str:
    """Return `LICENCES.md`. `backbone_labels` name the generator's backbone, and then the embedder's."""
    backbones = (spec.settings for spec in run.detector_metadata.to_extractor_spec(run.detector_directory).backbones)
    rows = [
        (label, backbone.name, get_backbone_license(backbone))
        for label, backbone in zip(backbone_labels, backbones, strict=False)
    ]
    model_name = run.detector_metadata.proposals.model_name
    if model_name:
        rows.append((f"{encoder_label}, and the names' embeddings", get_public_model_name(model_name), OWL_TERMS))
    if run.record.inputs.labeled:
        rows.insert(1, (generator_label, "The run's labelled images", "Those of the images"))
    elif not model_name:
        voc_terms = "Its images are from Flickr, under their owners' terms"
        rows.insert(1, (generator_label, "PASCAL VOC 2007 (Everingham et al., IJCV 2010)", voc_terms))
    rows.append(("The others", "The images that the run discovered in", "Those of the images"))
    teacher = run.cluster_result.teacher
    if teacher:
        teacher_name = get_public_model_name(teacher.model_name)
        rows.append(("The heads' labels", teacher_name, "That model's. Not eligible for the leaderboard."))
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"# The weights in this directory\n\n| Part | Comes from | Terms |\n|---|---|---|\n{table}"
