"""A real MLflow server goes down and loses things, and the workspace makes up for it."""

from orchestrator.tracking.store import Receipt
from tests.servers import MlflowServer


def test_sync_completes_what_the_server_missed_or_lost(project):
    project.plan("matrix: {count: [1, 2, 3]}\nsteps: {numbers: {task: toy.numbers, params: {count: $count}}}")
    gate = project.write("gate numbers 3", "")
    with MlflowServer(project.folder / "server") as server:
        project.environment["MLFLOW_TRACKING_URI"] = server.uri.replace("//", "//user:sesame@")

        def statuses():
            experiment = project.client(server.uri).get_experiment_by_name("plan")
            return sorted(run.info.status for run in project.runs(uri=server.uri).values()) if experiment else []

        def receipts():
            return [Receipt.read(path).status for path in project.workspace.glob("mlflow/published/*/*/[!.]*")]

        server.start()
        running = project.start("run", "plan.yaml")
        running.until(lambda: statuses() == ["FINISHED", "FINISHED", "RUNNING"])
        # A launch that has not heard the server's answer cannot know that it has those runs.
        running.until(lambda: receipts().count("FINISHED") == 2)
        server.kill()
        gate.unlink()
        output = running.finish()
        assert "Unpublished: 1 job (numbers count=3)" in output and "sesame" not in output
        assert "Unpublished: 3 jobs" in project.cli("sync", "plan.yaml", code=1)

        server.start()
        client, runs = project.client(server.uri), project.runs(uri=server.uri)
        client.delete_run(runs["numbers count=1"].info.run_id)
        project.cli("sync", "plan.yaml")
        assert statuses() == ["FINISHED"] * 3
        assert len(client.list_artifacts(runs["numbers count=3"].info.run_id)) == 5

        client.delete_experiment(runs["numbers count=1"].info.experiment_id)
        project.cli("sync", "plan.yaml")
        assert statuses() == ["FINISHED"] * 3
