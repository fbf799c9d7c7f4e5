"""Typed tables of numpy columns. Each field declares the column name under which it is stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from objdisc.structures.arrays import Array


def column(stored_name: str, *, optional: bool = False) -> Any:
    """Declare an array field. `stored_name` is part of the storage format, and the field's name is not."""
    metadata = {"stored_name": stored_name}
    return field(default=None, metadata=metadata) if optional else field(metadata=metadata)


def column_group(table_type: type[Table]) -> Any:
    """Declare an optional nested table, whose columns are stored beside the others."""
    return field(default=None, metadata={"table_type": table_type})


@dataclass(frozen=True, kw_only=True)
class Table:
    """Arrays of equal length. Subclasses declare them with `column` and `column_group`."""

    def __len__(self) -> int:
        return len(next(value for _, value in self._iterate_present_fields()))

    def __getitem__(self, rows: Array | slice) -> Self:
        return replace(self, **{spec.name: value[rows] for spec, value in self._iterate_present_fields()})

    @classmethod
    def concatenate(cls, tables: Sequence[Table]) -> Self:
        """Join the rows of one or more tables that have this type's columns."""
        parts = [cls.from_table(table).to_columns() for table in tables]
        for part in parts:
            if part.keys() != parts[0].keys():
                raise ValueError(f"tables must have the same columns: expected {list(parts[0])}, got {list(part)}")
        return cls.from_columns({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    @classmethod
    def from_table(cls, table: Table, **other_fields: Any) -> Self:
        """Build a table from the fields that `table` shares with this type, and from `other_fields`."""
        shared_fields = {spec.name: getattr(table, spec.name) for spec in fields(cls) if hasattr(table, spec.name)}
        return cls(**shared_fields | other_fields)

    @classmethod
    def from_columns(cls, columns: Mapping[str, Array]) -> Self:
        """Build a table from arrays by stored name. Undeclared columns are ignored."""
        values: dict[str, Any] = {}
        for spec in fields(cls):
            group_type = spec.metadata.get("table_type")
            if group_type and not columns.keys().isdisjoint(group_type.get_column_names()):
                values[spec.name] = group_type.from_columns(columns)
            elif spec.metadata.get("stored_name") in columns:
                values[spec.name] = columns[spec.metadata["stored_name"]]
        return cls(**values)

    def to_columns(self) -> dict[str, Array]:
        """Return the arrays that are present, by stored name."""
        columns: dict[str, Array] = {}
        for spec, value in self._iterate_present_fields():
            columns |= value.to_columns() if isinstance(value, Table) else {spec.metadata["stored_name"]: value}
        return columns

    @classmethod
    def get_column_names(cls) -> list[str]:
        """Return the stored names of all columns, optional ones included."""
        names = []
        for spec in fields(cls):
            if "table_type" in spec.metadata:
                names += spec.metadata["table_type"].get_column_names()
            elif "stored_name" in spec.metadata:
                names.append(spec.metadata["stored_name"])
        return names

    def _iterate_present_fields(self) -> Iterator[tuple[Field[Any], Any]]:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if spec.metadata and value is not None:
                yield spec, value


@dataclass(frozen=True, kw_only=True)
class ImageBoxes(Table):
    """Boxes in a list of images."""

    image_indices: Array = column("images")  # [N]
    boxes: Array = column("boxes")  # [N, 4] in pixels of the upright image at its original size

    def omit_images(self, image_indices: Sequence[int]) -> Self:
        """Return the rows that are in none of the given images."""
        return self[~np.isin(self.image_indices, image_indices)]
