import json

import numpy as np
import pytest
import safetensors.torch
import torch

from objdisc.clustering.algorithm import Clustering
from objdisc.clustering.projection import EmbeddingProjection
from objdisc.config import TrainSettings
from objdisc.models.cluster_heads import ClusterHeads
from objdisc.run_store.clusters import CLUSTERS_PER_GROUP, ClusterStore
from objdisc.run_store.record import TeacherSummary
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.structures.arrays import l2_normalize
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, RegionStream
from objdisc.training.head_fitter import HeadFitter
from support.builders import make_blobs, make_regions
from support.devices import on_each_device
from support.heads import make_head_inputs

CPU = torch.device("cpu")


def open_golden_store(run_path, record_name="run.json"):
    stage_path = json.loads((run_path / record_name).read_text())["stages"]["cluster"]["folder"]
    return ClusterStore(ArtifactDirectory(run_path / stage_path))


def write_store(directory, embeddings, cluster_ids, **fields):
    """Store a clustering of `make_regions(embeddings, **fields)`. Unassigned regions become a teacher's background."""
    directory.mkdir()
    store = ClusterStore(ArtifactDirectory(directory))
    stream = RegionStream.from_regions(make_regions(embeddings, **fields))
    projection = EmbeddingProjection.create_identity(embeddings.shape[1])
    vectors = projection.project_regions(make_regions(embeddings))
    cluster_count = cluster_ids.max() + 1
    clustering = Clustering(
        projection=projection,
        cluster_ids=cluster_ids,
        centroids=l2_normalize((np.arange(cluster_count)[:, None] == cluster_ids) @ vectors),
        known_classes=np.full(cluster_count, UNKNOWN_CLASS),
    )
    result = store.write_clustering(stream, clustering, seed=0)
    is_background = cluster_ids == UNASSIGNED
    if is_background.any():
        store.write_background(stream, is_background)
        result.teacher = TeacherSummary(
            model_name="teacher", class_names=[], absent_class_names=[], background_count=is_background.sum()
        )
    store.directory.mark_complete(result)
    return store


def compute_logits(heads, embeddings):
    return heads.compute_logits(make_head_inputs(np.pad(embeddings, [(0, 0), (0, 2)])))  # no size features


@on_each_device
@pytest.mark.parametrize(
    ("state_directory", "cluster_ids"),
    [pytest.param("earlier/1", range(8), id="before the review"), pytest.param(".", [0, 1, 8], id="changed by it")],
)
def test_fit_heads_reproduces_the_golden_heads(golden_run, state_directory, cluster_ids, device):
    stored_tensors = safetensors.torch.load_file(golden_run / state_directory / "detector/heads.safetensors")
    expected = ClusterHeads.from_tensors(stored_tensors, CPU)[torch.tensor(cluster_ids)]
    store = open_golden_store(golden_run, f"{state_directory}/run.json")

    actual = HeadFitter(store, TrainSettings(), torch.device(device)).fit_heads(0, cluster_ids)

    torch.testing.assert_close(actual.weights.cpu(), expected.weights, atol=2e-3, rtol=0)
    torch.testing.assert_close(actual.regressors.cpu(), expected.regressors, atol=1e-5, rtol=0)
    torch.testing.assert_close(actual.biases.cpu(), expected.biases)


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize("regressor", [False, True])
def test_settings_select_the_parts_to_train(golden_run, classifier, regressor):
    fitter = HeadFitter(open_golden_store(golden_run), TrainSettings(classifier=classifier, regressor=regressor), CPU)

    heads = fitter.fit_heads(0, fitter.list_cluster_ids(0))

    assert torch.equal(heads.weights, fitter.get_initial_heads(0).weights) != classifier
    assert heads.regressors.any() == regressor


def test_dropped_region_is_a_negative_for_its_former_cluster_only(golden_run):
    store = open_golden_store(golden_run)
    dropped_vector = torch.tensor(store.read_projection().project_regions(store.read_dropped_regions())[0])
    heads = HeadFitter(store, TrainSettings(), CPU).fit_heads(0, [0, 1])  # it was dropped from cluster 1
    (store.directory.path / "dropped.parquet").unlink()

    control_heads = HeadFitter(store, TrainSettings(), CPU).fit_heads(0, [0, 1])

    assert heads.weights[1] @ dropped_vector < control_heads.weights[1] @ dropped_vector - 0.01
    torch.testing.assert_close(heads.weights[0], control_heads.weights[0], atol=1e-3, rtol=0)


def test_separately_fitted_groups_classify_together_without_optional_columns(tmp_path):
    cluster_count = CLUSTERS_PER_GROUP + 2
    embeddings, labels = make_blobs(cluster_count, size_per_class=3)
    store = write_store(tmp_path / "cluster", embeddings, labels, known=None, regression_pairs=None, vote_counts=None)
    fitter = HeadFitter(store, TrainSettings(), CPU)

    groups = [fitter.fit_heads(index, fitter.list_cluster_ids(index)) for index in (0, 1)]

    assert list(map(len, groups)) == [CLUSTERS_PER_GROUP, 2]
    logits = torch.cat([compute_logits(heads, embeddings) for heads in groups], dim=1)
    assert logits.argmax(dim=1).tolist() == labels.tolist()


def test_heads_of_a_teachers_clusters_reject_its_background(tmp_path):
    embeddings, labels = make_blobs(class_count=3, size_per_class=40)
    embeddings[labels == 2] += 2 * embeddings[labels == 0]  # the background resembles cluster 0
    cluster_ids = np.where(labels == 2, UNASSIGNED, labels)
    fitter = HeadFitter(write_store(tmp_path / "cluster", embeddings, cluster_ids), TrainSettings(), CPU)

    heads = fitter.fit_heads(0, [0, 1])

    np.testing.assert_array_equal(compute_logits(heads, embeddings) > 0, cluster_ids[:, None] == [0, 1])
