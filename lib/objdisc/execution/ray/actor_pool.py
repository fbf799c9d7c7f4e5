"""A pool of Ray Data actors, and the Ray Data defaults that it overrides."""

import logging
import os
from typing import Any

import ray.data
from ray.data._internal.execution.operators.actor_pool_map_operator import ActorPoolMapOperator

from objdisc.config import ResourceSettings
from objdisc.execution.base import WorkerPoolSpec


def map_on_actors(
    name: str,
    actor_class: type,
    actor_arguments: tuple[Any, ...],
    task_count: int,
    pool: WorkerPoolSpec,
    resources: ResourceSettings,
) -> list[dict[str, Any]]:
    """Call an actor with `{"task": index}` for each task. Ray restarts a dead actor and retries its task.

    Args:
        actor_arguments: under 100 kB when pickled, with no object reference and no owning actor handle. Otherwise a
            restart depends on the object store, and Ray logs an error that it may fail.
    """
    logging.getLogger("ray.data").setLevel(logging.ERROR)  # the caller shows progress
    ray.data.DataContext.get_current().enable_progress_bars = False
    # Requested GPUs are waited for, so that an autoscaler adds their nodes. Other GPUs are used as they join.
    max_size = resources.get_max_workers(task_count) if pool.gpus_per_worker else pool.worker_count
    min_size = max_size if resources.gpus else pool.worker_count
    _limit_node_requests(pool, max_size)
    _pass_constructor_arguments_by_value()
    rows = [{"task": index} for index in range(task_count)]
    dataset = ray.data.from_items(rows, override_num_blocks=task_count).map(
        actor_class,
        fn_constructor_args=actor_arguments,
        compute=ray.data.ActorPoolStrategy(min_size=min_size, max_size=max_size, max_tasks_in_flight_per_actor=1),
        num_cpus=pool.cpus_per_worker,
        num_gpus=pool.gpus_per_worker,
    )
    dataset.set_name(name)
    return dataset.take_all()


def _limit_node_requests(pool: WorkerPoolSpec, max_size: int) -> None:
    """Keep Ray Data from requesting a node that `max_size` actors cannot use."""
    # The default policy requests room for one more actor whenever the nodes are busy, whatever the limits are.
    os.environ["RAY_DATA_CLUSTER_AUTOSCALER"] = "V2"
    ray.data.DataContext.get_current().execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        cpu=max_size * pool.cpus_per_worker, gpu=max_size * pool.gpus_per_worker
    )


def _pass_constructor_arguments_by_value() -> None:
    """Ray Data puts an actor's constructor arguments in the object store, however small. No option changes that."""
    operator_class: Any = ActorPoolMapOperator
    operator_class._map_transformer_ref = property(lambda operator: operator._map_transformer)
    operator_class._data_context_ref = property(lambda operator: operator.data_context)
