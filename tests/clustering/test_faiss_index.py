import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from objdisc.clustering import faiss_index
from objdisc.clustering.faiss_index import NearestNeighborIndex
from objdisc.structures.arrays import l2_normalize
from support.builders import make_blobs

EMBEDDINGS, LABELS = make_blobs(class_count=4, size_per_class=100, noise=0.5)
VECTORS = l2_normalize(EMBEDDINGS)
IMAGE_INDICES = np.arange(400) // 10

IMPORT_SCRIPT = """
import os, sys, threadpoolctl
from objdisc.clustering import faiss_index, incremental, teacher
assert not {"faiss", "torch"} & sys.modules.keys()
assert faiss_index.get_faiss_thread_count() >= 1
print(*(library.get("architecture") for library in threadpoolctl.threadpool_info()), *os.environ)
"""


def find_neighbors(count=400, exact=True):
    index = NearestNeighborIndex(VECTORS[:count], IMAGE_INDICES[:count], exact)
    return index.find_neighbors(VECTORS[:count], IMAGE_INDICES[:count])


def test_exact_search_returns_same_class_from_other_images():
    neighbors = find_neighbors()
    assert neighbors.valid_mask.all()
    assert (IMAGE_INDICES[neighbors.indices] != IMAGE_INDICES[:, None]).all()
    assert (LABELS[neighbors.indices] == LABELS[:, None]).all()


def test_approximate_search_masks_missing_neighbors():
    neighbors = find_neighbors(exact=False)
    assert neighbors.valid_mask.any(axis=1).all()
    assert (LABELS[neighbors.indices] == LABELS[:, None])[neighbors.valid_mask].all()


def test_regions_of_single_image_have_no_neighbors():
    neighbors = find_neighbors(5)
    assert neighbors.average_values(np.zeros(neighbors.indices.shape), default=np.arange(5)).tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(neighbors.smooth_vectors(VECTORS[:5], VECTORS[:5], 0.5), VECTORS[:5], atol=1e-6)


def test_smoothing_reduces_within_class_variance():
    smoothed_vectors = find_neighbors().smooth_vectors(VECTORS, VECTORS, 0.15)
    assert smoothed_vectors[:100].var(axis=0).sum() < 0.5 * VECTORS[:100].var(axis=0).sum()


@pytest.mark.parametrize(
    ("simd_extensions", "user_core_type", "expected_core_type"),
    [(["X86_V3", "X86_V4"], None, "SkylakeX"), (["X86_V3"], None, None), (["X86_V3", "X86_V4"], "Haswell", "Haswell")],
)
def test_openblas_core_type_is_set_only_during_import(monkeypatch, simd_extensions, user_core_type, expected_core_type):
    imports = []

    def record_import(name):
        imports.append((name, os.environ.get("OPENBLAS_CORETYPE")))

    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"found": simd_extensions}})
    monkeypatch.setattr(faiss_index, "importlib", SimpleNamespace(import_module=record_import))
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    if user_core_type:
        monkeypatch.setenv("OPENBLAS_CORETYPE", user_core_type)

    faiss_index._import_faiss.__wrapped__()

    assert imports == [("faiss", expected_core_type)]
    assert os.environ.get("OPENBLAS_CORETYPE") == user_core_type


def test_faiss_loads_on_first_use_without_fallback_kernels():
    words = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True, env={}).split()
    assert not {"Prescott", "OPENBLAS_CORETYPE"} & set(words)
