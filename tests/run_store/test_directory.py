import json
import logging

import pytest

from objdisc.errors import InputError
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.record import ReduceResult, RunRecord, StageResult, StageResults
from objdisc.run_store.status import StatusWriter, read_status
from objdisc.storage.files import list_files, write_bytes


def publish_outputs(run, key):
    write_bytes(run.path / f"stages/reduce-{key}/detector/detector.json", key.encode())
    run.publish(RunRecord(stages=StageResults(reduce=ReduceResult(directory=f"stages/reduce-{key}"))))


def read_contents(directory):
    return sorted(path.read_bytes() for path in list_files(directory).values())


@pytest.fixture
def run(storage_directory):
    run = RunDirectory(storage_directory)
    run.write_record(RunRecord())
    publish_outputs(run, "old")
    return run


@pytest.mark.parametrize("is_stage_deleted", [False, True])
def test_publish_keeps_a_copy_of_the_previous_outputs(run, is_stage_deleted):
    if is_stage_deleted:
        (run.path / "stages/reduce-old/detector/detector.json").unlink(missing_ok=False)
    publish_outputs(run, "new")
    assert read_contents(run.path / "detector") == [b"new"]
    assert read_contents(run.path / "stages") == [b"new", b"old"]


def test_publish_backs_up_user_files(run):
    for name in ("notes.txt", "detector/notes.txt", "detector/detector.json", "discovery.csv"):
        write_bytes(run.path / name, f"my {name}".encode())
    previous_contents = read_contents(run.path / "detector")
    publish_outputs(run, "new")
    assert (run.path / "notes.txt").read_bytes() == b"my notes.txt"
    assert {*previous_contents, b"my discovery.csv"} < set(read_contents(run.path / "stages"))


def test_directory_with_other_outputs_is_refused(storage_directory):
    write_bytes(storage_directory / "detector/mine.txt", b"")
    with pytest.raises(InputError, match="would overwrite its detector"):
        RunDirectory(storage_directory).read_record()


def test_output_digest_changes_later_directories(tmp_path):
    run = RunDirectory(tmp_path)
    keys = {"base": "a", "extract": "b"}

    def resolve_extract(base_digest):
        run.resolve_stage_directories(keys)["base"].mark_complete(StageResult(digest=base_digest))
        return run.resolve_stage_directories(keys)["extract"]

    assert resolve_extract("one") == resolve_extract("one") != resolve_extract("other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1]", "not written by objdisc"),
        ('{"format": 99}', "upgrade objdisc"),
        ('{"format": 2, "stages": {"base": {"seconds": "x"}}}', "damaged: stages.base.seconds"),
    ],
)
def test_invalid_record_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=message):
        RunDirectory(tmp_path).read_record()


def test_status_reads_a_run_without_status_file(tmp_path):
    result = {"seconds": 1.5, "classes": ["cat"], "views": 32, "steps": 1000, "workers": 2}
    write_bytes(tmp_path / "stages/base-0123/done.json", json.dumps(result).encode())
    record = {"format": 1, "stages": {"base": {"folder": "stages/base-0123", **result}}}
    write_bytes(tmp_path / "run.json", json.dumps(record).encode())
    status = read_status(RunDirectory(tmp_path))
    assert (status.results["base"].to_json(), status.states["extract"], status.is_running) == (result, "left", False)


def test_failure_is_recorded_with_its_log(run):
    def fail_in_stage():
        writer = StatusWriter(run, {"base": "key"})
        with writer.record_outcome():
            writer.report_progress("base", 1, 4)
            logging.getLogger("objdisc.test").info("before the failure")
            raise ValueError("first line\nsecond line")

    with pytest.raises(ValueError, match="first line"):
        fail_in_stage()
    logging.getLogger("objdisc.test").warning("after the run")

    status = read_status(run)
    log = status.log_path.read_bytes().decode()
    assert (status.states["base"], status.percent, status.error) == ("stopped", 25, "first line")
    assert "before the failure" in log
    assert "in fail_in_stage" in log
    assert "after the run" not in log
