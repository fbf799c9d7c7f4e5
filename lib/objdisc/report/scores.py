"""The report's scores. Their inputs are stored, so that they are computed again whenever the results change."""

from collections.abc import Sequence
from typing import Self

from objdisc.evaluation.evaluator import EvaluationResult, evaluate_run
from objdisc.evaluation.ground_truth import GroundTruth
from objdisc.run_store.completed_run import CompletedRun
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.storage.records import Record, read_versioned_record, write_versioned_record

SCORING_FILE_PATH = "report/scoring.json"
SCORING_FORMAT = 1


class ScoringInputs(Record):
    """The options of the last `objdisc report --truth`."""

    truth_path: str
    known_class_names: Sequence[str] | None = None  # None means the run's known classes
    other_run_path: str | None = None

    @classmethod
    def read(cls, run_path: StoragePath) -> Self | None:
        """Read a run's scoring inputs, if it has any."""
        path = run_path / SCORING_FILE_PATH
        return read_versioned_record(path, cls, SCORING_FORMAT) if path.is_file() else None

    def write(self, run_path: StoragePath) -> None:
        """Write the inputs to the run's report directory."""
        write_versioned_record(run_path / SCORING_FILE_PATH, self, SCORING_FORMAT)

    @staticmethod
    def remove(run_path: StoragePath) -> None:
        """Delete a run's scoring inputs, if it has any."""
        (run_path / SCORING_FILE_PATH).unlink(missing_ok=True)

    def evaluate(self, run: CompletedRun) -> list[EvaluationResult]:
        """Return the evaluation of `run`, and then that of the other run. Both are on the images of `run`."""
        runs = [run, CompletedRun.load(parse_path(self.other_run_path))] if self.other_run_path else [run]
        image_ids = [image.id for image in run.recorded_images.available_images.values()]
        ground_truth = GroundTruth.read(parse_path(self.truth_path)).select_images(image_ids)
        known_class_names = self.known_class_names
        if known_class_names is None:
            known_class_names = ground_truth.filter_class_names(run.detector_metadata.known_classes)
        return [evaluate_run(str(run.path), run.discovery_table, ground_truth, known_class_names) for run in runs]
