import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.data.formats.submission import (
    DETECTION_COLUMNS,
    DISCOVERY_COLUMNS,
    SubmissionTable,
    read_submission_csv,
    write_submission_csv,
)
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import ClusterAssignments
from support.builders import box_strategy, make_submission_table

HEADER = "image_id,x1,y1,x2,y2,cluster_id"
IMAGES = [ImageRecord("a.jpg", "/a.jpg", 0, 0), ImageRecord("b, c.jpg", "/b, c.jpg", 0, 0)]

image_id_strategy = st.sampled_from(
    ["9", "0", "a, b.jpg", 'say "x".png', "ünï/写真.jpg", "NA", "0997", "two\nlines.jpg"]
)
score_strategy = st.integers(0, 100).map(lambda percent: percent / 100)


@given(st.lists(st.tuples(image_id_strategy, box_strategy, st.integers(0, 5000), score_strategy), min_size=1))
def test_csv_round_trips(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("csv") / "detection.csv"
    table = make_submission_table(rows)

    assert write_submission_csv([table[:1], table[1:]], DETECTION_COLUMNS, path) == len(rows)
    np.testing.assert_equal(vars(read_submission_csv(path, DETECTION_COLUMNS)), vars(table))


def test_csv_without_rows_has_only_header(tmp_path):
    write_submission_csv([], DISCOVERY_COLUMNS, tmp_path / "rows.csv")

    assert (tmp_path / "rows.csv").read_text() == HEADER + "\n"
    assert len(read_submission_csv(tmp_path / "rows.csv", DISCOVERY_COLUMNS)) == 0


def test_discovery_csv_text_is_stable(tmp_path):
    assignments = ClusterAssignments(
        image_indices=np.array([1]), boxes=np.float32([[1.234, 2, 3.1, 4]]), cluster_ids=np.array([7])
    )

    write_submission_csv([SubmissionTable.from_assignments(assignments, IMAGES)], DISCOVERY_COLUMNS, tmp_path / "a.csv")

    assert (tmp_path / "a.csv").read_bytes() == f'{HEADER}\n"b, c.jpg",1.23,2.0,3.1,4.0,7\n'.encode()


def test_detection_csv_escapes_names_that_are_formulas(tmp_path):
    detections = DetectionBatch(
        image_indices=np.array([0]),
        boxes=np.float32([[1, 2, 3, 4]]),
        class_ids=np.array([1]),
        scores=np.float32([0.12345678]),
    )
    tables = [SubmissionTable.from_detections(batch, IMAGES) for batch in (DetectionBatch.create_empty(), detections)]

    write_submission_csv(tables, DETECTION_COLUMNS, tmp_path / "a.csv", class_names={0: "cat", 1: "=1+1"})

    assert (tmp_path / "a.csv").read_text() == f"{HEADER},conf_score,name\na.jpg,1.0,2.0,3.0,4.0,1,0.123457,'=1+1\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}\n9.0,1,2,3.5,4,7.0\n",
        f"\ufeff{HEADER}\r\n9,1,2,3.5,4,7\r\n,,,,,\r\n\r\n",
        ",cluster_id,image_id,x1,y1,x2,y2\n0,7,9,1,2,3.5,4",
        "Image_ID, x1, y1, x2, y2, cluster_id\n9, 1, 2, 3.5, 4, 7\n",
        f'{HEADER}\n"9","1","2","3.5","4","7"\n',
        f"\n{HEADER}\n9,1,2,3.5,4,7\n  \n",
        f"{HEADER}\n9,1,2,3.5,4,7\n".replace(",", ";"),
        f"{HEADER}\n9,1,2,3.5,4,7\n".replace(",", "\t"),
    ],
)
def test_reader_accepts_common_csv_variants(tmp_path, text):
    (tmp_path / "rows.csv").write_bytes(text.encode())

    actual = read_submission_csv(tmp_path / "rows.csv", DISCOVERY_COLUMNS)

    np.testing.assert_equal(vars(actual), vars(make_submission_table([(9, (1, 2, 3.5, 4), 7)])))


@pytest.mark.parametrize("column_name", ["image_id", "Image ID", '" IMAGE_ID "'])
def test_reader_keeps_image_ids_as_text(tmp_path, column_name):
    (tmp_path / "rows.csv").write_text(f"{column_name},x1,y1,x2,y2,cluster_id\n0997,1,2,3,4,7\n12e3,1,2,3,4,7\n")

    assert read_submission_csv(tmp_path / "rows.csv", DISCOVERY_COLUMNS).image_ids.tolist() == ["0997", "12e3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not UTF-8 CSV"),
        ("9,1,2,3,4,7\n", "needs the header"),
        (HEADER.replace(",", ";") + "\n9;1,5;2;3;4;7\n", "x1 must contain numbers"),
        (f"{HEADER}\n9,1,2\n", "Expected 6 columns"),
        (f'{HEADER}\n9,"1,5",2,3,4,7\n', "x1 must contain numbers"),
        (f"{HEADER}\n9,1,2,3,4,7\n9,1,,3,4,7\n", "row 2 after the header: y1 is empty"),
        (f"{HEADER}\n9,5,2,3,4,7\n", "must have x1 <= x2"),
        (f"{HEADER}\n9,1,2,3,4,7.5\n", "not an integer"),
        (f"{HEADER}\n,1,2,3,4,7\n", "image_id is empty"),
    ],
)
def test_reader_rejects_malformed_csv(tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)

    with pytest.raises(InputError, match=message):
        read_submission_csv(tmp_path / "rows.csv", DISCOVERY_COLUMNS)
