"""Ray's private names are still there. The scenarios show that they do what they are for."""

import ast
import inspect
import json
import os
import pkgutil
from pathlib import Path

import pytest
import ray

from orchestrator.cluster import internals
from orchestrator.cluster.submission import MOST_BYTES


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.worker:print_to_stdstream",
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_monitor",
        "ray._private.node:Node.start_log_monitor",
        "ray._private.utils:get_dashboard_dependency_error",
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray._private.state:state._connect_and_get_accessor",
        "ray._raylet:GlobalStateAccessor.get_placement_group_table",
        "ray.core.generated.gcs_pb2:PlacementGroupTableData.REMOVED",
        "ray.autoscaler._private.kuberay.autoscaling_config:AutoscalingConfigProducer",
        "ray.train.v2._internal.execution.worker_group:WorkerGroup.execute_single_async",
    ],
)
def test_a_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


def test_the_names_of_settings(monkeypatch):
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME
    from ray._private import ray_constants
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR as variable

    assert MOST_BYTES + (4 << 20) < ray_constants.DASHBOARD_CLIENT_MAX_SIZE
    assert internals.HEAD == HEAD_NODE_RESOURCE_NAME
    assert [*internals.LOOPBACK_ONLY] == [ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR]
    monkeypatch.setenv(variable, json.dumps({"runtime_env": {"working_dir": "x"}}))
    internals.keep_bundle_on_head()
    assert json.loads(os.environ[variable]) == {"runtime_env": {}}


def test_the_private_arguments():
    options = internals.init_options(Path("ray"), 1, ["code"])
    assert options.pop("job_config")._py_driver_sys_path == ["code"]
    assert all(f'"{name}"' in inspect.getsource(inspect.unwrap(ray.init)) for name in options)
    assert internals.preferring("a" * 56).soft and 1 <= internals.detected_cpus() <= os.cpu_count()


def test_no_other_module_imports_a_private_one():
    for path in set(Path(internals.__file__).parents[1].rglob("*.py")) - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ray"):
                assert "._" not in node.module and not any(each.name.startswith("_") for each in node.names), path
