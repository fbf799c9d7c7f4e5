import operator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from objdisc.errors import InputError
from objdisc.storage.parquet import TableWriter, read_table, write_table
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import AssignedRegions, ClusterAssignments, Regions
from support.builders import make_blobs, make_regions

# Stored runs depend on these column names.
REGION_FIELDS_BY_COLUMN = {
    "images": "image_indices",
    "boxes": "boxes",
    "scores": "scores",
    "embeddings": "embeddings",
    "votes": "vote_counts",
    "cut_sides": "truncated_side_counts",
    "known_classes": "known.classes",
    "known_probabilities": "known.probabilities",
    "known_scores": "known.scores",
    "typicality": "known.prototype_z_scores",
    "hidden": "regression_pairs.box_features",
    "offsets": "regression_pairs.box_deltas",
}


def make_random_regions(count):
    rng = np.random.default_rng(0)
    columns = make_regions(make_blobs(1, count)[0]).to_columns()
    return Regions.from_columns(
        {name: rng.uniform(0, 100, array.shape).astype(array.dtype) for name, array in columns.items()}
    )


def assert_columns_equal(actual, expected):
    assert actual.to_columns().keys() == expected.to_columns().keys()
    for name, expected_array in expected.to_columns().items():
        np.testing.assert_array_equal(actual.to_columns()[name], expected_array, strict=True)


@pytest.mark.parametrize("count", [0, 5])
@pytest.mark.parametrize("absent_fields", [[], ["known"], ["vote_counts", "known", "regression_pairs"]])
def test_regions_round_trip(tmp_path, count, absent_fields):
    regions = replace(make_random_regions(count), **dict.fromkeys(absent_fields))

    write_table(tmp_path / "shard.parquet", regions)

    assert_columns_equal(read_table(tmp_path / "shard.parquet", Regions), regions)


def test_region_column_names_are_stable(tmp_path):
    regions = make_random_regions(5)

    write_table(tmp_path / "shard.parquet", regions)

    arrow_table = pq.read_table(tmp_path / "shard.parquet")
    assert sorted(arrow_table.column_names) == sorted(REGION_FIELDS_BY_COLUMN)
    for column_name, field_path in REGION_FIELDS_BY_COLUMN.items():
        assert arrow_table[column_name].to_pylist() == operator.attrgetter(field_path)(regions).tolist()
    assert arrow_table.schema.field("embeddings").type.value_type == pa.float16()


def test_cluster_and_detection_column_names_are_stable():
    assert set(AssignedRegions.get_column_names()) == {*REGION_FIELDS_BY_COLUMN, "name_ids", "name_scores", "clusters"}
    assert set(ClusterAssignments.get_column_names()) == {"images", "boxes", "clusters"}
    assert set(DetectionBatch.get_column_names()) == {"images", "boxes", "clusters", "scores"}


def test_read_table_selects_declared_columns(storage_directory):
    regions = AssignedRegions.from_table(make_random_regions(3), cluster_ids=np.array([4, 4, 2]))
    write_table(storage_directory / "shard.parquet", regions)

    actual = read_table(storage_directory / "shard.parquet", ClusterAssignments)

    assert_columns_equal(actual, ClusterAssignments.from_table(regions))


def test_table_writer_appends_in_order(tmp_path):
    regions = make_random_regions(5)
    writer = TableWriter(tmp_path / "shard.parquet")

    for rows in (slice(0, 2), slice(2, 2), slice(2, 5)):
        writer.append(regions[rows])
    writer.close()

    assert_columns_equal(read_table(tmp_path / "shard.parquet", Regions), regions)


def test_truncated_file_is_rejected(tmp_path):
    path = tmp_path / "shard.parquet"
    write_table(path, make_random_regions(5))
    path.write_bytes(path.read_bytes()[:-10])

    with pytest.raises(InputError, match=r"shard\.parquet is damaged"):
        read_table(path, Regions)
