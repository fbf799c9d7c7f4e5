import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.data.annotations import AnnotatedImage, Annotation
from objdisc.data.images import ImageRecord
from objdisc.data.mosaics import MosaicSample, MosaicTile
from objdisc.storage.files import write_bytes
from objdisc.storage.hashing import KeyRecord, compute_cache_key, compute_file_digest
from objdisc.storage.paths import READ_CHUNK_BYTES

GOLDEN_KEYS_PATH = Path(__file__).parents[1] / "golden/keys.json"

scalar_strategy = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
literal_strategy = st.recursive(
    scalar_strategy,
    lambda children: st.lists(children) | st.lists(children).map(tuple) | st.dictionaries(scalar_strategy, children),
    max_leaves=10,
)


@dataclass
class PlainDataclass:
    value: int


@dataclass
class RenamedClass:
    renamed_field: list

    def to_key_record(self):
        return KeyRecord("Original", field=self.renamed_field, tag=None)


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@given(st.lists(literal_strategy, max_size=3))
def test_key_of_literals_is_hash_of_repr(values):
    assert compute_cache_key(*values) == hash_text(repr(tuple(values)))


def test_key_uses_names_of_key_record():
    assert compute_cache_key(RenamedClass([1, "a"])) == hash_text("(Original(field=[1, 'a'], tag=None),)")


@pytest.mark.parametrize("value", [PlainDataclass(1), np.float64(1), np.int64(1), np.str_("a"), Path("a"), {1}])
def test_key_rejects_values_without_stable_serialization(value):
    for container in (value, [value], {"name": value}, RenamedClass([value])):
        with pytest.raises(TypeError, match=type(value).__name__):
            compute_cache_key(container)


def test_mosaic_key_matches_golden_key():
    record = ImageRecord("0", "/data/it's ü/0.jpg", 1000, 10**18)
    image = AnnotatedImage(record, (Annotation("cat", (1.0, 2.5, 30.0, 40.0)),), declared_size=(640.0, 480.0))
    sample = MosaicSample(grid_size=1, tiles=(MosaicTile(image, (640, 480), is_flipped=True),), is_portrait=False)

    assert compute_cache_key("backbone", sample) == json.loads(GOLDEN_KEYS_PATH.read_text())["feature_cache"]


def test_file_digest_is_sha256(storage_directory):
    write_bytes(storage_directory / "file", b"content")

    assert compute_file_digest(storage_directory / "file") == hashlib.sha256(b"content").hexdigest()


@pytest.mark.parametrize(("size", "expected_read_count"), [(0, 0), (2**20, 1), (READ_CHUNK_BYTES + 1, 2)])
def test_digest_of_an_object_takes_one_request_per_chunk(s3_server, bucket, size, expected_read_count):
    content = np.random.default_rng(0).bytes(size)
    write_bytes(bucket / "file", content)
    s3_server.requests.clear()

    assert compute_file_digest(bucket / "file") == hashlib.sha256(content).hexdigest()
    assert [method for method, _ in s3_server.requests] == ["HEAD", *["GET"] * expected_read_count]
