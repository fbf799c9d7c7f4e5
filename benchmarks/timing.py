"""Measuring time and peak memory, in a new process for each measurement."""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

from objdisc.execution.base import get_peak_gigabytes

OBJDISC_COMMAND = (sys.executable, "-m", "objdisc")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gigabytes: float  # of the largest process
    quality: str = ""  # a metric of the output, printed beside the time

    @classmethod
    def from_current_process(cls, seconds: float, quality: str = "") -> Self:
        """Combine `seconds` with the peak memory of this process."""
        return cls(seconds, get_peak_gigabytes(), quality)

    def divide_time(self, item_count: int) -> Self:
        """Return the measurement with the time per item."""
        return replace(self, seconds=self.seconds / item_count)


type Benchmark = Callable[[], Measurement]


def time_call[**Parameters](
    function: Callable[Parameters, object], *args: Parameters.args, **kwargs: Parameters.kwargs
) -> float:
    """Return the wall-clock seconds of one call."""
    start_time = time.monotonic()
    function(*args, **kwargs)
    return time.monotonic() - start_time


def measure_steady_state[Item](function: Callable[[Item], object], items: Iterable[Item]) -> Measurement:
    """Measure the median time of `function` on `items`. The first item is a warm-up, and is excluded."""
    durations = [time_call(function, item) for item in items]
    return Measurement.from_current_process(statistics.median(durations[1:]))


def run_in_new_process[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call `function` in a process with a separate peak memory. With `spawn`, it would inherit this process's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def measure_command(*arguments: object) -> Measurement:
    """Measure a command from start to exit, or raise `RuntimeError` with its output if it fails."""
    return run_in_new_process(_run_command, [str(argument) for argument in arguments])


def print_comparison(
    title: str, peers: Mapping[str, Benchmark], candidates: Mapping[str, Benchmark], round_count: int
) -> None:
    """Run all benchmarks once per round. Print their median times, and each candidate's speedup over each peer."""
    benchmarks = {**peers, **candidates}
    rounds = [{name: benchmark() for name, benchmark in benchmarks.items()} for _ in range(round_count)]
    seconds = {name: statistics.median(results[name].seconds for results in rounds) for name in benchmarks}
    print(title)
    for name in benchmarks:
        speedups = [f"{seconds[peer] / seconds[name]:.2f}x {peer}" for peer in peers if name in candidates]
        peak_gigabytes = max(results[name].peak_gigabytes for results in rounds)
        notes = ", ".join(filter(None, [*speedups, rounds[0][name].quality]))
        print(f"  {name:24} {seconds[name]:9.3g} s {peak_gigabytes:5.1f} GB  {notes}", flush=True)


def _run_command(command: list[str]) -> Measurement:
    start_time = time.monotonic()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{process.stdout}{process.stderr}")
    return Measurement(time.monotonic() - start_time, get_peak_gigabytes(resource.RUSAGE_CHILDREN))
