"""The challenge's CSV files, `discovery.csv` and `detection.csv`."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from objdisc.data.annotations import BOX_DECIMALS, SCORE_DECIMALS
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError, format_cause
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import ClusterAssignments
from objdisc.structures.table import Table, column

BOX_COLUMNS = ("x1", "y1", "x2", "y2")
DISCOVERY_COLUMNS = ("image_id", *BOX_COLUMNS, "cluster_id")
DETECTION_COLUMNS = (*DISCOVERY_COLUMNS, "conf_score")
_DELIMITERS = ",;\t"
_FIRST_LINE = re.compile(rb"[\r\n]*([^\r\n]*)")
_MAX_HEADER_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class SubmissionTable(Table):
    """The rows of `discovery.csv` or, with scores, of `detection.csv`."""

    image_ids: Array = column("image_id")  # [N] str
    boxes: Array = column("boxes")  # [N, 4] in pixels of the original image
    cluster_ids: Array = column("cluster_id")  # [N]
    scores: Array | None = column("conf_score", optional=True)  # [N]

    @classmethod
    def from_assignments(cls, assignments: ClusterAssignments, images: Sequence[ImageRecord]) -> Self:
        """Build the rows of `discovery.csv`. The image indices of `assignments` refer to `images`."""
        image_ids = _get_image_ids(assignments.image_indices, images)
        return cls(image_ids=image_ids, boxes=assignments.boxes, cluster_ids=assignments.cluster_ids)

    @classmethod
    def from_detections(cls, detections: DetectionBatch, images: Sequence[ImageRecord]) -> Self:
        """Build the rows of `detection.csv`. The image indices of `detections` refer to `images`."""
        return cls(
            image_ids=_get_image_ids(detections.image_indices, images),
            boxes=detections.boxes,
            cluster_ids=detections.class_ids,
            scores=detections.scores,
        )


def write_submission_csv(
    tables: Iterable[SubmissionTable],
    columns: tuple[str, ...],
    path: Path,
    class_names: Mapping[int, str] | None = None,
) -> int:
    """Write the rows of `tables` to a local file, and return their count.

    Args:
        columns: `DETECTION_COLUMNS` for tables with scores, and otherwise `DISCOVERY_COLUMNS`.
        class_names: Names by cluster id. If given, they are written in a last column, `name`.
    """
    # The apostrophe keeps a spreadsheet from reading a name as a formula.
    escaped_names = {key: re.sub(r"^(?=[-=+@])", "'", name) for key, name in (class_names or {}).items()}
    row_count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns if class_names is None else [*columns, "name"])
        for table in tables:
            arrays = [table.image_ids, *table.boxes.astype(np.float64).round(BOX_DECIMALS).T, table.cluster_ids]
            if table.scores is not None:
                arrays.append(table.scores.astype(np.float64).round(SCORE_DECIMALS))
            if class_names is not None:
                arrays.append(np.array([escaped_names[key] for key in table.cluster_ids.tolist()], dtype=object))
            writer.writerows(zip(*(array.tolist() for array in arrays), strict=True))
            row_count += len(table)
    return row_count


def read_submission_csv(path: StoragePath, columns: tuple[str, ...]) -> SubmissionTable:
    """Read and validate `columns`, by name. An id may be written `9.0`, as in the organizers' files."""
    table = _read_columns(path, columns)
    numbers = {name: _parse_numbers(table[name], name, path) for name in columns[1:]}
    boxes = np.stack([numbers[name] for name in BOX_COLUMNS], axis=1)
    _check_rows(np.all(boxes[:, 2:] >= boxes[:, :2], axis=1), path, "the box must have x1 <= x2 and y1 <= y2")
    _check_rows(numbers["cluster_id"] % 1 == 0, path, "cluster_id is not an integer")
    _check_rows(table["image_id"].is_valid().to_numpy(), path, "image_id is empty")
    image_ids = pc.utf8_trim_whitespace(table["image_id"].cast(pa.string()))
    image_ids = pc.replace_substring_regex(image_ids, r"^([0-9]+)\.0*$", r"\1")
    return SubmissionTable(
        image_ids=image_ids.to_numpy(),
        boxes=boxes,
        cluster_ids=numbers["cluster_id"].astype(np.int64),
        scores=numbers.get("conf_score"),
    )


def _get_image_ids(image_indices: Array, images: Sequence[ImageRecord]) -> Array:
    return np.array([images[index].id for index in image_indices.tolist()], dtype=object)


def _read_columns(path: StoragePath, columns: tuple[str, ...]) -> pa.Table:
    content = path.read_bytes()
    try:
        header_line = _FIRST_LINE.findall(content[:_MAX_HEADER_BYTES])[0].decode("utf-8-sig")
        delimiter = max(_DELIMITERS, key=header_line.count)
        stored_names = next(csv.reader([header_line], delimiter=delimiter))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            parse_options=pyarrow.csv.ParseOptions(
                delimiter=delimiter, invalid_row_handler=lambda row: "error" if row.text.strip() else "skip"
            ),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types={name: pa.string() for name in stored_names if _normalize_name(name) == "image_id"},
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        header = [_normalize_name(name) for name in table.column_names]
    except (pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not UTF-8 CSV with one header line: {format_cause(error)}") from error
    if any(header.count(name) != 1 for name in columns):
        raise InputError(f"{path} needs the header {','.join(columns)}; got {','.join(header)!r}")
    table = table.rename_columns(header).select(columns)
    # Spreadsheets write empty rows as bare commas.
    has_value = np.any([array.is_valid().to_numpy() for array in table.columns], axis=0)
    return table.filter(pa.array(has_value))


def _normalize_name(column_name: str) -> str:
    return "_".join(column_name.lower().split())


def _parse_numbers(array: pa.ChunkedArray, column_name: str, path: StoragePath) -> Array:
    try:
        values: Array = array.cast(pa.float64()).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{path}: {column_name} must contain numbers such as 12.5: {error}") from error
    _check_rows(np.isfinite(values), path, f"{column_name} is empty or not finite")
    return values


def _check_rows(valid_mask: Array, path: StoragePath, message: str) -> None:
    if not valid_mask.all():
        raise InputError(f"{path}, row {valid_mask.argmin() + 1} after the header: {message}")
