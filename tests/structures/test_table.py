from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.structures.table import Table, column, column_group


@dataclass(frozen=True, kw_only=True)
class Group(Table):
    first: np.ndarray = column("stored_first")
    second: np.ndarray = column("stored_second")


@dataclass(frozen=True, kw_only=True)
class BaseTable(Table):
    ids: np.ndarray = column("stored_ids")


@dataclass(frozen=True, kw_only=True)
class FullTable(BaseTable):
    vectors: np.ndarray = column("stored_vectors")
    weights: np.ndarray | None = column("stored_weights", optional=True)
    group: Group | None = column_group(Group)


def make_table(ids, has_weights=True, has_group=True):
    """Build a table in which every column is a function of `ids`."""
    ids = np.array(ids, dtype=np.int64)
    return FullTable(
        ids=ids,
        vectors=np.stack([ids, -ids], axis=1).astype(np.float16),
        weights=ids / 2 if has_weights else None,
        group=Group(first=ids + 1, second=ids + 2) if has_group else None,
    )


def assert_tables_equal(actual, expected):
    assert type(actual) is type(expected)
    assert actual.to_columns().keys() == expected.to_columns().keys()
    for name, expected_array in expected.to_columns().items():
        np.testing.assert_array_equal(actual.to_columns()[name], expected_array, strict=True)


id_list_strategy = st.lists(st.integers(0, 100), max_size=8)


@given(id_list_strategy, st.booleans(), st.booleans())
def test_columns_round_trip(ids, has_weights, has_group):
    table = make_table(ids, has_weights, has_group)

    restored = FullTable.from_columns(table.to_columns())

    assert_tables_equal(restored, table)
    assert len(restored) == len(ids)
    assert (restored.weights is not None) == has_weights
    assert (restored.group is not None) == has_group


@given(id_list_strategy, st.booleans(), st.booleans(), st.data())
def test_indexing_selects_same_rows_of_every_column(ids, has_weights, has_group, data):
    table = make_table(ids, has_weights, has_group)
    mask = np.array(data.draw(st.lists(st.booleans(), min_size=len(ids), max_size=len(ids))), dtype=bool)
    permutation = np.array(data.draw(st.permutations(range(len(ids)))), dtype=np.int64)

    for rows in (mask, permutation, data.draw(st.slices(len(ids)))):
        assert_tables_equal(table[rows], make_table(table.ids[rows], has_weights, has_group))


@given(st.lists(id_list_strategy, min_size=1, max_size=4), st.booleans(), st.booleans())
def test_concatenate_preserves_row_order(id_lists, has_weights, has_group):
    actual = FullTable.concatenate([make_table(ids, has_weights, has_group) for ids in id_lists])

    assert_tables_equal(actual, make_table([row_id for ids in id_lists for row_id in ids], has_weights, has_group))


def test_concatenate_keeps_only_columns_of_its_type():
    actual = BaseTable.concatenate([make_table([1]), BaseTable(ids=np.array([2]))])

    assert_tables_equal(actual, BaseTable(ids=np.array([1, 2])))


@pytest.mark.parametrize("order", [1, -1])
def test_concatenate_rejects_different_optional_columns(order):
    tables = [make_table([1], has_group=False), make_table([2])][::order]

    with pytest.raises(ValueError, match="stored_first"):
        FullTable.concatenate(tables)


def test_columns_use_stored_names():
    required_names = ["stored_ids", "stored_vectors"]
    all_names = [*required_names, "stored_weights", "stored_first", "stored_second"]

    assert FullTable.get_column_names() == list(make_table([1]).to_columns()) == all_names
    assert list(make_table([1], has_weights=False, has_group=False).to_columns()) == required_names


def test_from_columns_ignores_undeclared_columns():
    assert_tables_equal(BaseTable.from_columns(make_table([1]).to_columns()), BaseTable(ids=np.array([1])))


@pytest.mark.parametrize("missing_name", ["stored_vectors", "stored_second"])
def test_from_columns_rejects_missing_column_or_partial_group(missing_name):
    columns = make_table([1]).to_columns()
    del columns[missing_name]

    with pytest.raises(TypeError, match=missing_name.removeprefix("stored_")):
        FullTable.from_columns(columns)


def test_from_table_adds_and_overrides_fields():
    table = make_table([1, 2])

    extended = FullTable.from_table(BaseTable(ids=table.ids), vectors=table.vectors)

    assert_tables_equal(extended, replace(table, weights=None, group=None))
    assert_tables_equal(FullTable.from_table(table, group=None), replace(table, group=None))
