"""What Ray knows of the cluster's nodes, of this worker, and of reservations."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence

import ray
from ray._private.state import state
from ray.core.generated.gcs_pb2 import PlacementGroupTableData  # type: ignore[attr-defined]
from ray.util.placement_group import PlacementGroup, remove_placement_group

from orchestrator.cluster.autoscaler import NodeType
from orchestrator.scheduler.capacity import Node
from orchestrator.scheduler.worker import Seat

_ACCELERATOR = "accelerator_type:"


def _node(node_id: str | None, resources: Mapping[str, float]) -> Node:
    types = frozenset(name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR))
    # The autoscaler knows a type's memory only if its configuration says so.
    memory = resources.get("memory", 0 if node_id else math.inf)
    return Node(node_id, resources.get("CPU", 0), resources.get("GPU", 0), memory, types)


def cluster_nodes(types: Sequence[NodeType]) -> list[Node]:
    """The nodes that are up, and those that the autoscaler can still add."""
    nodes = [_node(node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"]]
    unclaimed = Counter((node.cpus, node.gpus) for node in nodes)
    for each in types:
        node = _node(None, each.resources)
        present = min(unclaimed[node.cpus, node.gpus], each.most)
        unclaimed[node.cpus, node.gpus] -= present
        nodes += [node] * (each.most - present)
    return nodes


def own_seat(rank: int = 0, workers: int = 1) -> Seat:
    ids = tuple(str(each) for each in ray.get_gpu_ids())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return Seat(ray.get_runtime_context().get_node_id(), ids, visible.index(ids[0]) if ids else None, rank, workers)


def free_abandoned_reservations() -> None:
    """Remove this launch's placement groups whose Ray Train controller died. Ray does so only with its dashboard."""
    job = ray.get_runtime_context().get_job_id()
    for raw in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(raw)
        if group.creator_job_id.hex() == job and group.creator_actor_dead and group.state != group.REMOVED:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
