"""numpy helpers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


def sample_evenly(count: int, max_count: int) -> Array:
    """Return up to `max_count` evenly spaced indices in `range(count)`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)


def group_indices(keys: Array) -> Iterator[tuple[Any, Array]]:
    """Yield each distinct key with the indices at which it occurs. Keys and indices ascend."""
    order = np.argsort(keys, kind="stable")
    distinct_keys, starts = np.unique(keys[order], return_index=True)
    return zip(distinct_keys.tolist(), np.split(order, starts)[1:], strict=True)


def l2_normalize(vectors: Array) -> Array:
    """Scale vectors to unit length along the last axis, in float32."""
    vectors = vectors.astype(np.float32)
    normalized: Array = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
    return normalized
