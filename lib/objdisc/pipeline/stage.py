"""The interface of a stage."""

from typing import Protocol

from objdisc.execution.base import Executor
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.progress import ProgressCallback
from objdisc.run_store.record import StageResult
from objdisc.storage.hashing import KeyValue


class Stage(Protocol):
    """One step of the pipeline. Its module must import without torch, so that a finished run is checked quickly.

    Attributes:
        name: its command, and its key in `StageResults`.
        description: the help text of its command.
        revision: raise it when the stage would write something else for the same inputs. Later stages rerun too.
    """

    name: str
    description: str
    revision: int

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        """Return the inputs and settings that determine the output, besides the outputs of earlier stages.

        The tuple is hashed into stored directory names. Append a new value only when it differs from its default.
        """

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        """Return whether the parent run's output is still valid, provided that those of earlier stages are."""

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> StageResult:
        """Write what is missing from the stage's directory."""
