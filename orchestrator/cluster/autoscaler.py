"""Finds the types of node that the cluster's autoscaler can add.

Ray publishes them nowhere, so this runs on the head.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

UNBOUNDED = 64
"""How many nodes are counted on where a type has no limit."""


@dataclass(frozen=True)
class NodeType:
    resources: dict[str, float]
    most: int


def node_types(gcs_address: str) -> list[NodeType]:
    config = _launcher_config(gcs_address) or _kuberay_config() or {}
    limit = config.get("max_workers", UNBOUNDED)
    types = config.get("available_node_types", {})
    return [
        NodeType(each.get("resources", {}), min(each.get("max_workers", limit), limit, 16 * UNBOUNDED))
        for name, each in types.items()
        if name != config.get("head_node_type")
    ]


def _launcher_config(gcs_address: str) -> Any:
    """From `ray up` or `ray start --autoscaling-config`: the file that the autoscaler's process was given."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(each.split("=", 1) for each in process.info["cmdline"] or [] if "=" in each)
        if options.get("--gcs-address") == gcs_address and "--autoscaling-config" in options:
            with suppress(OSError):
                return YAML(typ="safe").load(Path(options["--autoscaling-config"]).expanduser())
    return None


def _kuberay_config() -> Any:
    """KubeRay's autoscaler runs beside a head that has no monitor, and reads the RayCluster with the head's rights."""
    if "--no-monitor" not in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
        return None
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text(encoding="utf-8")
    return AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], namespace.strip())()
