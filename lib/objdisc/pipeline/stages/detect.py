"""The `detect` stage."""

import functools

import numpy as np
import safetensors.numpy

from objdisc.execution.base import BatchInferenceJob, Executor
from objdisc.inference.metadata import (
    BACKBONE_FILE_STEM,
    DEFAULT_SCORE_THRESHOLDS,
    EMBEDDER_BACKBONE_FILE_STEM,
    GENERATOR_FILE_NAME,
    HEADS_FILE_NAME,
    PROJECTION_FILE_NAME,
    BackboneMetadata,
    DetectorMetadata,
    EmbedderMetadata,
    ProposalMetadata,
)
from objdisc.models.weights import BackboneSpec
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.progress import ProgressCallback
from objdisc.run_store.checkpoints import get_full_cluster_weights, get_head_weights
from objdisc.run_store.clusters import ClusterStore, count_groups
from objdisc.run_store.record import BaseResult, DetectResult
from objdisc.storage.artifacts import ArtifactDirectory, ShardMetadata
from objdisc.storage.files import copy_path, map_in_threads, write_bytes
from objdisc.storage.hashing import KeyValue, compute_cache_key, compute_file_digest
from objdisc.storage.parquet import read_table, serialize_table
from objdisc.storage.paths import StoragePath


class DetectStage:
    """Assembles the detector, and runs it on the held-out images."""

    name = "detect"
    description = "Detect on the held-out images."
    revision = 2

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        review = () if plan.review_state.is_empty else (plan.review_state,)
        return (plan.heldout_images, plan.settings.detect, *review)

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        return (
            plan.settings.detect == parent.record.settings.detect
            and compute_cache_key(plan.heldout_images) == parent.record.heldout_key
            and plan.review_state.to_json() == parent.record.review_state.to_json()
        )

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> DetectResult:
        directory = plan.directories[self.name]
        detector_path = directory.path / "detector"
        metadata = _assemble_detector(plan, detector_path)
        if not plan.heldout_images:
            return DetectResult(image_count=0, row_count=0, shard_count=0, skip_reasons={})

        import torch

        from objdisc.inference.classifier import DetectorRegions, RegionClassifier
        from objdisc.inference.detector import DetectorExtractor

        regions_directory = self.get_regions_directory(plan)
        worker_count = 0
        if not regions_directory.is_complete():
            job = BatchInferenceJob(
                name=self.name,
                images=plan.heldout_images,
                build_predictor=functools.partial(DetectorExtractor, detector_path, metadata),
                output_directory=regions_directory,
                required_paths=plan.get_required_paths(plan.heldout_images),
            )
            inference_result = executor.run_inference(job, progress)
            regions_directory.mark_complete(inference_result)
            worker_count = inference_result.worker_count

        classifier = RegionClassifier(detector_path, metadata, torch.device("cpu"))
        shard_paths = regions_directory.list_shard_paths()
        row_count = 0
        for index, path in enumerate(shard_paths):
            detections = classifier.filter_by_threshold(
                classifier.classify_regions(read_table(path, DetectorRegions)), 0
            )
            directory.get_shard(index).write(serialize_table(detections), ShardMetadata(row_count=len(detections)))
            row_count += len(detections)
        counts = {"row_count": row_count, "shard_count": len(shard_paths), "worker_count": worker_count}
        return regions_directory.read_metadata(DetectResult).model_copy(update=counts)

    def get_regions_directory(self, plan: Plan) -> ArtifactDirectory:
        """Return the directory of the held-out regions. Its key omits the clusters, so new ones need no image pass."""
        spec = plan.extractor_spec
        weights_paths = [plan.get_generator_weights_path(), *_get_full_cluster_paths(plan).values()]
        key_inputs = (
            spec.backbone.cache_key,
            [compute_file_digest(path) for path in weights_paths],
            plan.settings.extract,
            plan.heldout_images,
            plan.settings.detect,
            *spec.get_generator_key_inputs(),
            *spec.get_embedder_key_inputs(),
        )
        return ArtifactDirectory(plan.run.stages_path / f"heldout-{compute_cache_key(self.revision, key_inputs)}")


def _get_full_cluster_paths(plan: Plan) -> dict[int, StoragePath]:
    cluster_ids = sorted(set(plan.settings.train.full_clusters))
    return {
        cluster_id: get_full_cluster_weights(plan.directories["train"], cluster_id).path for cluster_id in cluster_ids
    }


def _assemble_detector(plan: Plan, detector_path: StoragePath) -> DetectorMetadata:
    settings = plan.settings
    spec = plan.extractor_spec
    review_state = plan.review_state
    clusters = ClusterStore(plan.directories["cluster"])
    class_names = plan.directories["base"].read_metadata(BaseResult).class_names
    cluster_names = review_state.get_cluster_names(clusters.read_default_names(class_names))

    _concatenate_heads(plan.directories["train"], len(cluster_names), detector_path / HEADS_FILE_NAME)
    copy_path(plan.get_generator_weights_path(), detector_path / GENERATOR_FILE_NAME)
    copy_path(clusters.projection_path, detector_path / PROJECTION_FILE_NAME)
    full_cluster_paths = _get_full_cluster_paths(plan)
    for path in full_cluster_paths.values():
        copy_path(path, detector_path / path.name)
    proposals = ProposalMetadata(type=spec.proposals.type)
    if spec.proposal_model_digest:
        proposals.model_name = spec.proposals.model
        proposals.model_digest = spec.proposal_model_digest
    embedder = EmbedderMetadata(type=spec.embedder_type)
    if spec.separate_embedder_backbone:
        embedder.backbone = _store_backbone(spec.separate_embedder_backbone, detector_path, EMBEDDER_BACKBONE_FILE_STEM)

    reported_ids = sorted(set(range(len(cluster_names))).difference(review_state.merged, review_state.rejected))
    metadata = DetectorMetadata(
        **dict(_store_backbone(spec.backbone, detector_path, BACKBONE_FILE_STEM)),
        proposals=proposals,
        embedder=embedder,
        crop_size=settings.extract.crop_size,
        class_aware=settings.extract.class_aware,
        regions_per_image=settings.detect.regions_per_image,
        min_score=settings.detect.min_score,
        nearest_centroid=not settings.train.classifier,
        known_classes=class_names,
        cluster_names=cluster_names,
        full_clusters=list(full_cluster_paths),
        thresholds=dict.fromkeys(reported_ids, DEFAULT_SCORE_THRESHOLDS[spec.proposals.type]),
        merged=review_state.merged,
    )
    metadata.write(detector_path)
    return metadata


def _concatenate_heads(train_directory: ArtifactDirectory, cluster_count: int, output_path: StoragePath) -> None:
    paths = [get_head_weights(train_directory, index).path for index in range(count_groups(cluster_count))]
    groups = map_in_threads(lambda path: safetensors.numpy.load(path.read_bytes()), paths)
    tensors = {key: np.concatenate([group[key] for group in groups]) for key in groups[0]}
    write_bytes(output_path, safetensors.numpy.save(tensors))


def _store_backbone(backbone: BackboneSpec, detector_path: StoragePath, file_stem: str) -> BackboneMetadata:
    """A user's weights file is copied, so that the detector does not depend on it."""
    file_name = None
    if backbone.settings.weights:
        file_name = file_stem + backbone.settings.weights.suffix
        copy_path(backbone.settings.weights, detector_path / file_name)
    return BackboneMetadata(
        backbone_name=backbone.settings.name,
        backbone_file=file_name,
        backbone_sha256=backbone.sha256,
        max_grid_size=backbone.settings.max_grid_size,
    )
