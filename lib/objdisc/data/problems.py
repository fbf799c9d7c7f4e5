"""Inputs that are not used, or that are not used as they were written."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputProblem:
    """A file or an annotation that is skipped or corrected, and why."""

    path: str  # of the file
    reason: str  # one line that makes sense after "PATH: "

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"
