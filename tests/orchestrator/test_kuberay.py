"""The example for KubeRay: its pods by Kubernetes's schema, and the rest by KubeRay's fields and Ray's autoscaler."""

from pathlib import Path

import kubernetes_validate
import ray
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ruamel.yaml import YAML

VOLUME, CLUSTER = YAML(typ="safe").load_all(Path(__file__).parents[2] / "examples/kuberay.yaml")
# Of ray.io/v1 in KubeRay 1.6.
SPEC = {
    "authOptions",
    "autoscalerOptions",
    "enableInTreeAutoscaling",
    "headGroupSpec",
    "rayVersion",
    "workerGroupSpecs",
}
GROUP = {"groupName", "replicas", "minReplicas", "maxReplicas", "rayStartParams", "template"}


def test_the_manifest():
    spec = CLUSTER["spec"]
    assert spec.keys() <= SPEC and spec["authOptions"] == {"mode": "token", "secretName": "ray-token"}
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    kubernetes_validate.validate(VOLUME, "1.34", strict=True)
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        assert group.keys() <= GROUP
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
    config = _derive_autoscaling_config_from_ray_cr(CLUSTER | {"metadata": {"name": "memory", "namespace": "default"}})
    gpu = config["available_node_types"]["gpu"]
    assert (gpu["max_workers"], gpu["resources"]["GPU"]) == (8, 1)
