"""The channel between workers and the driver: progress reports, log records, errors and crash counts."""

import functools
import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from logging.handlers import QueueHandler
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord, escape_path
from objdisc.errors import InputError
from objdisc.execution.base import WorkerPoolSpec
from objdisc.execution.ray.resources import count_worker_slots, list_live_nodes, make_timeout_error

logger = logging.getLogger(__name__)

MAX_CRASHES_PER_IMAGE = 2
POLL_INTERVAL_SECONDS = 0.25
SHUTDOWN_TIMEOUT_SECONDS = 30


class _MonitorActor:
    def __init__(self) -> None:
        self._messages: list[object] = []
        self._attempt_counts: Counter[Hashable] = Counter()
        self._references: list[ray.ObjectRef[Any]] = []

    def set_references(self, references: list[ray.ObjectRef[Any]]) -> None:
        self._references = references

    def get_references(self) -> list[ray.ObjectRef[Any]]:
        return self._references

    def append_message(self, message: object) -> None:
        self._messages.append(message)

    def drain_messages(self) -> list[object]:
        messages = self._messages
        self._messages = []
        return messages

    def start_attempt(self, task_id: Hashable) -> int:
        self._attempt_counts[task_id] += 1
        return self._attempt_counts[task_id] - 1

    def finish_attempt(self, task_id: Hashable) -> None:
        del self._attempt_counts[task_id]


class WorkerMonitor[Report]:
    """A picklable handle to an actor that runs on the driver's node, and so outlives the workers."""

    def __init__(self) -> None:
        driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        # Without task events, polling does not flood the dashboard's task list.
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": driver_node, "enable_task_events": False}
        self._actor_name = f"objdisc-monitor-{uuid.uuid4().hex}"
        self._actor = ray.remote(_MonitorActor).options(name=self._actor_name, **options).remote()

    def __getstate__(self) -> dict[str, str]:
        # The driver's handle holds an object reference, which a restartable actor's arguments must not contain.
        return {"_actor_name": self._actor_name}

    @functools.cached_property
    def _actor(self) -> Any:
        return ray.get_actor(self._actor_name)

    def share_value(self, value: object) -> None:
        """Keep `value` in the object store for `get_shared_value`, for as long as the monitor exists."""
        ray.get(self._actor.set_references.remote([ray.put(value)]))  # in a list, or the actor would unpickle it

    def get_shared_value(self) -> Any:
        """Return the value that the driver passed to `share_value`."""
        (reference,) = ray.get(self._actor.get_references.remote())
        return ray.get(reference)

    def send_report(self, report: Report) -> None:
        """Pass a worker's progress report to the driver."""
        self.put_nowait(report)

    def put_nowait(self, message: object) -> None:
        """Queue a message for the driver. `QueueHandler` calls this method by name."""
        ray.get(self._actor.append_message.remote(message))

    def start_attempt(self, task_id: Hashable) -> int:
        """Record an attempt at a task, and return the number of earlier attempts that crashed their worker."""
        return int(ray.get(self._actor.start_attempt.remote(task_id)))

    @contextmanager
    def forward_errors_to_driver(self) -> Iterator[None]:
        """Send a worker's log records and exceptions to the driver during a block.

        The driver raises input and storage errors unchanged. Ray would wrap them in tracebacks.
        """
        handler = QueueHandler(self)  # type: ignore[arg-type]
        logging.getLogger("objdisc").addHandler(handler)
        try:
            yield
        except Exception as error:
            logger.exception("a worker on node %s failed", ray.get_runtime_context().get_node_id())
            if isinstance(error, InputError | OSError):
                self.put_nowait(error)
            raise
        finally:
            logging.getLogger("objdisc").removeHandler(handler)

    def find_crashing_images(
        self, images: Sequence[ImageRecord], process_image: Callable[[ImageRecord], object]
    ) -> dict[str, str]:
        """Process `images` one at a time, so that a worker crash is attributed to a single image.

        Returns:
            A skip reason, by image id, for each image that reached `MAX_CRASHES_PER_IMAGE`.
        """
        skip_reasons = {}
        for image in images:
            if self.start_attempt(image.id) >= MAX_CRASHES_PER_IMAGE:
                reason = f"the image {escape_path(image.path)} crashed its worker {MAX_CRASHES_PER_IMAGE} times"
                logger.warning("skipping an image: %s", reason)
                skip_reasons[image.id] = reason
                continue
            process_image(image)
            ray.get(self._actor.finish_attempt.remote(image.id))
        return skip_reasons

    def supervise[Result](
        self,
        run_job: Callable[[], Result],
        pool: WorkerPoolSpec,
        resources: ResourceSettings,
        on_report: Callable[[Report], None],
    ) -> Result:
        """Call `run_job` in a thread, handle the workers' messages while it runs, and return its result.

        Ray would wait forever for a lost node, and Ray Train would treat Ctrl-C as success, hence the thread.

        Raises:
            InputError: if no node has room for a worker during `resources.wait_minutes`.
        """
        outcome = _start_daemon_thread(run_job)
        last_available_time = time.monotonic()
        while True:
            is_done = bool(futures.wait([outcome], POLL_INTERVAL_SECONDS).done)
            errors = []
            for message in ray.get(self._actor.drain_messages.remote()):
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).handle(message)
                elif isinstance(message, Exception):
                    errors.append(message)
                else:
                    on_report(message)
            if errors:
                futures.wait([outcome], SHUTDOWN_TIMEOUT_SECONDS)
                raise errors[0]
            if is_done:
                return outcome.result()
            if count_worker_slots(pool, list_live_nodes()):
                last_available_time = time.monotonic()
            elif time.monotonic() - last_available_time > 60 * resources.wait_minutes:
                raise make_timeout_error(pool, resources)


def _start_daemon_thread[Result](function: Callable[[], Result]) -> futures.Future[Result]:
    outcome: futures.Future[Result] = futures.Future()

    def run_function() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return outcome
