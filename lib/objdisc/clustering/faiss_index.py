"""Spherical k-means and nearest-neighbor search. Faiss is imported on first use, because the import is slow."""

import functools
import importlib
import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from objdisc.backends.gpu_visibility import are_gpus_hidden, release_torch_gpu_memory
from objdisc.clustering.disk_matrix import DiskBackedMatrix
from objdisc.structures.arrays import Array, l2_normalize, sample_evenly

KMEANS_ITERATIONS = 20
MAX_KMEANS_SAMPLES = 200_000  # unless that leaves too few per cluster
MIN_KMEANS_SAMPLES_PER_CLUSTER = 20

NEIGHBOR_COUNT = 20
SMOOTHING_NEIGHBOR_COUNT = 10
IVF_NLIST = 256
IVF_NPROBE = 8


def get_faiss_device() -> Literal["GPU", "CPU"]:
    """Return where Faiss runs. Its k-means falls back to the CPU without a warning."""
    return "GPU" if not are_gpus_hidden() and _import_faiss().get_num_gpus() else "CPU"


def get_faiss_thread_count() -> int:
    """Return the number of OpenMP threads that Faiss uses."""
    return int(_import_faiss().omp_get_max_threads())


def run_kmeans(
    vectors: DiskBackedMatrix,
    row_indices: Array,
    cluster_count: int,
    seed: int,
    weights: Array | None = None,
    initialization_count: int = 1,
) -> Array:
    """Run spherical k-means on some rows of a matrix of unit vectors.

    Args:
        weights: A weight for every row of `vectors`.
        initialization_count: The number of runs, of which the best is used.

    Returns:
        The cluster of each of `row_indices`. Some clusters may be empty.
    """
    max_sample_count = max(MAX_KMEANS_SAMPLES, MIN_KMEANS_SAMPLES_PER_CLUSTER * cluster_count)
    sample_indices = row_indices[sample_evenly(len(row_indices), max_sample_count)]
    sample = vectors.read_rows(sample_indices)
    model = _import_faiss().Kmeans(
        sample.shape[1],
        cluster_count,
        niter=KMEANS_ITERATIONS,
        nredo=initialization_count,
        spherical=True,
        seed=seed,
        gpu=_prepare_gpu(),
        min_points_per_centroid=1,
    )
    model.train(sample, None if weights is None else weights[sample_indices])
    return np.concatenate([model.assign(block)[1].astype(np.int32) for block in vectors.read_blocks(row_indices)])


@dataclass(frozen=True)
class Neighbors:
    """Each query's K nearest neighbors in other images, by descending similarity. K is at most `NEIGHBOR_COUNT`."""

    indices: Array  # [R, K] into the indexed vectors
    valid_mask: Array  # [R, K] false for padding, where the search returned too few vectors of other images

    def select_nearest(self, count: int) -> Neighbors:
        """Return only the first `count` neighbors of each query."""
        return Neighbors(self.indices[:, :count], self.valid_mask[:, :count])

    def average_values(self, values: Array, default: Array) -> Array:
        """Return the [R] means of the neighbors' [R, K] `values`. A query without neighbors gets its [R] `default`."""
        counts = self.valid_mask.sum(axis=1)
        return np.where(counts, (values * self.valid_mask).sum(axis=1) / counts.clip(min=1), default)

    def smooth_vectors(self, query_vectors: Array, indexed_vectors: Array, weight: float) -> Array:
        """Add `weight` times each of its nearest neighbors to each query vector, and normalize the sum.

        The neighbors are in other images, so this reduces the influence of the query's background.
        """
        smoothed_vectors = query_vectors.copy()
        for indices, valid_mask in zip(self.indices.T[:SMOOTHING_NEIGHBOR_COUNT], self.valid_mask.T, strict=False):
            smoothed_vectors += indexed_vectors[indices] * (np.float32(weight) * valid_mask[:, None])
        return l2_normalize(smoothed_vectors)


class NearestNeighborIndex:
    """An inner-product index of region vectors. Unless `exact`, a CPU searches it approximately, with an IVF index."""

    def __init__(self, vectors: Array, image_indices: Array, exact: bool = True) -> None:
        faiss = _import_faiss()
        self.vectors = vectors
        self._image_indices = image_indices
        uses_gpu = _prepare_gpu()
        is_flat = exact or uses_gpu
        description = "Flat" if is_flat else f"IVF{IVF_NLIST},Flat"
        self._index = faiss.index_factory(vectors.shape[1], description, faiss.METRIC_INNER_PRODUCT)
        if uses_gpu:
            self._index = faiss.index_cpu_to_all_gpus(self._index)
        if not is_flat:
            faiss.extract_index_ivf(self._index).nprobe = IVF_NPROBE
            self._index.train(vectors)
        self._index.add(vectors)

    def find_neighbors(self, query_vectors: Array, query_image_indices: Array) -> Neighbors:
        """Find the nearest neighbors of [R, D] vectors, excluding those in the query's image."""
        candidate_count = min(3 * NEIGHBOR_COUNT, len(self.vectors))  # some candidates are in the query's image
        _, candidates = self._index.search(query_vectors, candidate_count)
        valid_mask = (candidates >= 0) & (self._image_indices[candidates] != query_image_indices[:, None])
        order = np.argsort(~valid_mask, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
        return Neighbors(np.take_along_axis(candidates, order, axis=1), np.take_along_axis(valid_mask, order, axis=1))


def _prepare_gpu() -> bool:
    """Return whether Faiss runs on a GPU. If it does, make the memory in torch's cache available to it."""
    uses_gpu = get_faiss_device() == "GPU"
    if uses_gpu:
        release_torch_gpu_memory()
    return uses_gpu


@functools.cache
def _import_faiss() -> Any:
    """Import Faiss with AVX-512 kernels if the CPU has them. Its OpenBLAS uses SSE3 on CPUs it does not recognize."""
    has_avx512 = "X86_V4" in np.show_config("dicts")["SIMD Extensions"].get("found", ())
    if not has_avx512 or "OPENBLAS_CORETYPE" in os.environ:
        return importlib.import_module("faiss")
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    try:
        return importlib.import_module("faiss")
    finally:
        del os.environ["OPENBLAS_CORETYPE"]  # other libraries detect the CPU correctly
