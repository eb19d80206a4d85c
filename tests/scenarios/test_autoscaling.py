"""Ray's own autoscaler grows a cluster from no workers, with its provider of local nodes."""

import json

import pytest

from tests.servers import Cluster, free_port

HEAD_ID = "f" * 51 + "00000"
COMMANDS = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
CONFIG = {
    "cluster_name": "local",
    "max_workers": 2,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 1, "GPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 2},
    },
    "head_node_type": "ray.head.default",
    "idle_timeout_minutes": 5,
    **{f"{name}_commands": [] for name in COMMANDS},
    **{name: {} for name in ("docker", "auth", "file_mounts")},
    **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
}


@pytest.mark.long
def test_demand_reaches_the_autoscaler_and_new_nodes_get_work(project):
    port = free_port()
    provider = CONFIG["provider"] | {"gcs_address": f"127.0.0.1:{port}"}
    config = project.write("cluster.yaml", json.dumps(CONFIG | {"provider": provider}))
    project.plan("""
        steps:
          numbers: {task: toy.numbers, params: {count: 2}}
          powers: {task: toy.powers, params: {numbers: $numbers}}
    """)
    gates = [project.write(f"gate shard {n}^2", "") for n in (0, 1)]
    environment = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    with Cluster(dashboard=False, port=port, head_options=[f"--autoscaling-config={config}"], **environment) as cluster:
        project.environment |= cluster.client_environment
        command = ["run", "plan.yaml", "--address", cluster.address]
        assert "2 nodes of 1 CPU, 1 GPU;" in project.cli(*command, "--set", "powers.resources.gpus=2", code=2)
        running = project.start(*command)
        running.until(lambda: sum(what.startswith("waiting") for what, _ in project.journal()) == 2)
        for gate in gates:
            gate.unlink()
        running.finish()
        assert not (cluster.folder / "outside.txt").exists()
    hardware = list(project.load().statuses.values())[1].result.hardware
    assert len({place["node"] for place in hardware}) == 2 and all(place["gpu_ids"] for place in hardware)
