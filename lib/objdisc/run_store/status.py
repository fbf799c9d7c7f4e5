"""`status.json` and the log, which describe a run that is in progress or has failed."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field

from objdisc.errors import InputError
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.record import StageResult, StageResults
from objdisc.storage.files import write_bytes
from objdisc.storage.locking import is_locked
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record, parse_record, read_json_or_empty, write_json

logger = logging.getLogger(__name__)

MIN_WRITE_INTERVAL_SECONDS = 5

type StageState = Literal["done", "running", "stopped", "damaged", "left"]


class _StatusRecord(Record):
    stage_keys: Annotated[dict[str, str], Field(alias="keys")] = {}
    stage_name: Annotated[str | None, Field(alias="stage")] = None
    percent: int = 0
    error: str | None = None
    log_path: Annotated[str | None, Field(alias="log")] = None  # relative to the run


@dataclass(frozen=True)
class RunStatus:
    states: dict[str, StageState]
    results: dict[str, StageResult]  # of the stages that are done
    percent: int  # of the stage that is running or stopped
    is_running: bool
    error: str | None
    log_path: StoragePath | None


class StatusWriter:
    """Maintains `status.json`. `run.json` changes only on success, so it cannot describe an unfinished run."""

    def __init__(self, run: RunDirectory, stage_keys: Mapping[str, str]) -> None:
        self._run = run
        self._record = _StatusRecord(stage_keys=dict(stage_keys))
        self._next_write_time = 0.0
        self._write()

    def report_progress(self, stage_name: str, completed: int, total: int) -> None:
        """Record a stage's progress. Within a stage, writes are at least `MIN_WRITE_INTERVAL_SECONDS` apart."""
        is_new_stage = self._record.stage_name != stage_name
        self._record.stage_name = stage_name
        self._record.percent = 100 * completed // total
        if is_new_stage or time.monotonic() >= self._next_write_time:
            self._write()

    @contextmanager
    def record_outcome(self) -> Iterator[None]:
        """Save the package's log records in the run directory during a block, and record the block's exception."""
        self._record.log_path = f"logs/{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.log"
        handler = _StorageLogHandler(self._run.path / self._record.log_path)
        package_logger = logging.getLogger("objdisc")
        previous_level = package_logger.level
        package_logger.setLevel(min(logging.INFO, package_logger.getEffectiveLevel()))
        package_logger.addHandler(handler)
        try:
            yield
        except BaseException as error:
            logger.exception("the run failed")
            message = str(error).partition("\n")[0] or type(error).__name__
            self._record.error = message if isinstance(error, Exception) else "an interruption"
            self._write()
            raise
        finally:
            package_logger.removeHandler(handler)
            package_logger.setLevel(previous_level)

    def _write(self) -> None:
        self._next_write_time = time.monotonic() + MIN_WRITE_INTERVAL_SECONDS
        with suppress(OSError):  # a failed status update must neither fail the run nor mask its error
            write_json(_get_status_path(self._run), self._record.to_json())


class _StorageLogHandler(logging.Handler):
    """Rewrites the whole file for each record, because object storage cannot append. A run logs few records."""

    def __init__(self, path: StoragePath) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [pid %(process)d] %(name)s: %(message)s"))
        self._path = path
        self._text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self._text += f"{self.format(record)}\n"
        with suppress(OSError):
            write_bytes(self._path, self._text.encode(errors="backslashreplace"))


def read_status(run: RunDirectory) -> RunStatus:
    """Return the state of each stage of the last run, and how that run ended."""
    if not run.record_path.exists():
        raise InputError(f"{run.path} is not a run directory")
    is_running = is_locked(run.path)
    status = parse_record(_StatusRecord, read_json_or_empty(_get_status_path(run)), _get_status_path(run))
    directories = run.get_recorded_directories(run.read_record())
    if status.stage_keys:
        directories = run.resolve_stage_directories(status.stage_keys)
    results = {
        name: directory.read_metadata(StageResult) for name, directory in directories.items() if directory.is_complete()
    }

    def get_state(stage_name: str) -> StageState:
        if stage_name in results:
            return "done"
        if stage_name in directories and directories[stage_name].has_marker():
            return "damaged"
        if stage_name == status.stage_name:
            return "running" if is_running else "stopped"
        return "left"

    states = {name: get_state(name) for name in StageResults.model_fields}
    log_path = run.path / status.log_path if status.log_path else None
    return RunStatus(states, results, status.percent, is_running, status.error, log_path)


def _get_status_path(run: RunDirectory) -> StoragePath:
    return run.stages_path / "status.json"
