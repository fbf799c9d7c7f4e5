"""Random codes of the regions' names, which keep classes of similar appearance and meaning apart.

The text embeddings of "fork" and "spoon" are close, whereas their codes are nearly orthogonal.
"""

import math

import numpy as np

from objdisc.structures.arrays import Array, l2_normalize
from objdisc.structures.regions import NamePredictions

CODE_DIM = 64
SCORE_EXPONENT = 2  # favors a region's best name
FULL_WEIGHT_PERPLEXITY = 256


def compute_code_weight(names: NamePredictions) -> float:
    """Return a weight from 0 to 1 that grows with the variety of `names`.

    Where most regions share a few names, the others are noise that would split a class.
    """
    return math.sqrt(min(1, (names.compute_perplexity() - 1) / FULL_WEIGHT_PERPLEXITY))


def encode_names(names: NamePredictions) -> Array:
    """Return [R, CODE_DIM] unit vectors. A name's code depends only on its id."""
    codes = np.random.default_rng(0).standard_normal((names.ids.max() + 1, CODE_DIM), np.float32)
    weights = l2_normalize(names.scores) ** SCORE_EXPONENT
    return l2_normalize(np.einsum("rk,rkd->rd", weights, codes[names.ids]))
