"""All that relies on Ray's private names, which is why Ray is pinned to one minor version. Each has a test."""

import json
import os
from pathlib import Path
from typing import Any

HEAD = "node:__internal_head__"
"""The resource that only the head has."""
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this is what keeps every port on loopback."""


def silence_cluster_errors() -> None:
    """Ray prints a paragraph for every worker that dies, whatever `log_to_driver` says. The scheduler gives a line."""
    from ray._private import worker

    worker.print_to_stdstream = lambda *_, **__: None


def leave_out_services() -> None:
    """Start a private instance without what serves a dashboard or an autoscaler.

    The API server queries cloud metadata services even with usage statistics off, and no setting stops it. The others
    slow the start, and the full agent waits for seconds if another instance has its fixed port.
    """
    from ray._private import utils
    from ray._private.node import Node

    for name in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(Node, name, lambda *_, **__: None)
    utils.get_dashboard_dependency_error = lambda: ImportError()  # The agent is then that of a minimal install.


def detected_cpus() -> int:
    """As Ray counts them, heeding cgroups."""
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus())


def init_options(
    folder: Path, memory: int | None, python_path: list[str], address: str | None = None
) -> dict[str, Any]:
    """For `ray.init`: its temporary folder, the memory to hand out, additions to the workers' path, and its address."""
    from ray.job_config import JobConfig

    options = {"_temp_dir": str(folder), "_memory": memory, "_node_ip_address": address}
    return options | {"job_config": JobConfig(_py_driver_sys_path=python_path)}


def preferring(node: str) -> Any:
    """A scheduling strategy that takes another node if this one is full, as it may be on a shared cluster."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def keep_bundle_on_head() -> None:
    """Ray would hand a submitted launch's files and environment to every worker, and they need neither.

    Where nodes share a disk, each would also unpack them anew over the folder that the driver is running from.
    """
    name = "RAY_JOB_CONFIG_JSON_ENV_VAR"
    os.environ[name] = json.dumps(json.loads(os.environ[name]) | {"runtime_env": {}})


def free_abandoned_placement_groups() -> None:
    """Remove this launch's placement groups whose Ray Train controller died. Ray does so only with its dashboard."""
    import ray
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData  # type: ignore[attr-defined]
    from ray.util.placement_group import PlacementGroup, remove_placement_group

    job = ray.get_runtime_context().get_job_id()
    for raw in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(raw)
        if group.creator_job_id.hex() == job and group.creator_actor_dead and group.state != group.REMOVED:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def kuberay_config() -> Any:
    """KubeRay's autoscaler runs beside a head that has no monitor, and reads the RayCluster with the head's rights."""
    if "--no-monitor" not in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text(encoding="utf-8")
    return AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], namespace.strip())()


def start_on_rank(worker_group: Any, rank: int, function: Any, *arguments: Any) -> Any:
    """Start a call on one worker of Ray Train, whose public interface can only give all the same arguments."""
    return worker_group.execute_single_async(rank, function, *arguments)
