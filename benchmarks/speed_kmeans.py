"""The part `kmeans`: objdisc's k-means against scikit-learn's, on synthetic unit vectors."""

import time
from functools import partial

import numpy as np
from sklearn.cluster import KMeans, MiniBatchKMeans

from benchmarks.timing import Measurement, print_comparison, run_in_new_process
from objdisc.clustering.disk_matrix import ROWS_PER_BLOCK, DiskBackedMatrix
from objdisc.clustering.faiss_index import get_faiss_device, run_kmeans
from objdisc.structures.arrays import group_indices, l2_normalize

VECTOR_DIM = 258
NOISE_SCALE = 0.8


def compare_kmeans(vector_count: int, cluster_count: int, round_count: int) -> None:
    """Print the time, the memory and the mean cosine similarity to the centroid of each implementation."""

    def measure_implementation(name: str) -> Measurement:
        return run_in_new_process(_measure_kmeans, name, vector_count, cluster_count)

    peers = {name: partial(measure_implementation, name) for name in ("KMeans", "MiniBatchKMeans")}
    candidates = {"objdisc": partial(measure_implementation, "objdisc")}
    print_comparison(f"k-means, {vector_count} vectors, {cluster_count} clusters", peers, candidates, round_count)


def _generate_vectors(vector_count: int, class_count: int) -> DiskBackedMatrix:
    """Return noisy copies of `class_count` centers, with a long-tailed class distribution."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((class_count, VECTOR_DIM), np.float32)
    class_indices = (class_count * rng.random(vector_count) ** 2).astype(int)
    vectors = DiskBackedMatrix()
    for block_classes in np.array_split(class_indices, 1 + vector_count // ROWS_PER_BLOCK):
        noise = rng.standard_normal((len(block_classes), VECTOR_DIM), np.float32)
        vectors.append_rows(l2_normalize(centers[block_classes] + NOISE_SCALE * noise))
    return vectors


def _measure_kmeans(implementation_name: str, vector_count: int, cluster_count: int) -> Measurement:
    vectors = _generate_vectors(vector_count, class_count=2 * cluster_count)
    row_indices = np.arange(vector_count)
    if implementation_name == "objdisc":
        get_faiss_device()  # imports Faiss before the timer starts
        assign_labels = partial(run_kmeans, vectors, row_indices, cluster_count, seed=0)
    elif implementation_name == "KMeans":
        # The default initialization, k-means++, would dominate the time.
        model = KMeans(cluster_count, init="random", n_init=1, max_iter=10, random_state=0)
        assign_labels = partial(model.fit_predict, vectors.read_rows(row_indices))
    else:
        model = MiniBatchKMeans(cluster_count, random_state=0)
        assign_labels = partial(model.fit_predict, vectors.read_rows(row_indices))

    start_time = time.monotonic()
    labels = assign_labels()
    seconds = time.monotonic() - start_time

    # The norm of a sum of unit vectors is the sum of their cosine similarities to their centroid.
    similarity_sum = sum(float(np.linalg.norm(vectors.sum_rows(indices))) for _, indices in group_indices(labels))
    return Measurement.from_current_process(seconds, f"mean cosine {similarity_sum / vector_count:.4f}")
