"""A launch as a Ray Job, whose driver runs on the cluster's head."""

import logging
import os
import re
import secrets
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.cluster.address import refusal, require_listening
from orchestrator.cluster.session import prepare_environment
from orchestrator.errors import InputError
from orchestrator.signals import LONGEST_STOP_SECONDS, REQUEUE

POLL_SECONDS = 1.0


class Submissions:
    def __init__(self, address: str) -> None:
        require_listening(address)
        prepare_environment()
        # Ray lets these variables overrule the address that it is given.
        os.environ.pop("RAY_API_SERVER_ADDRESS", None)
        os.environ["RAY_ADDRESS"] = self._address = address
        from ray.job_submission import JobSubmissionClient

        logging.disable(logging.WARNING)
        with self._talking():
            self._client = JobSubmissionClient(address)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if "status code 404" in str(error):
                raise InputError(
                    f"the Ray cluster at {self._address} has no such launch; give the id that `submit` printed."
                ) from None
            raise refusal(self._address, error) from None

    def submit(self, name: str, arguments: list[str], bundle: Path, environment: dict[str, str]) -> str:
        """Start `orchestrator` with these arguments, and return the launch's id."""
        # Ray's own wait between SIGTERM and SIGKILL is three seconds, too short for a checkpoint.
        environment = environment | {
            "RAY_JOB_STOP_WAIT_TIME_S": str(int(LONGEST_STOP_SECONDS) + 15),
        }
        with self._talking():
            return self._client.submit_job(
                entrypoint=shlex.join(["exec", "python", "-m", "orchestrator", *arguments]),
                submission_id=f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-')[:40] or 'plan'}-{secrets.token_hex(3)}",
                runtime_env={"working_dir": str(bundle), "env_vars": environment},
            )

    def exit_code(self, launch: str) -> int | None:
        """None while it runs."""
        with self._talking():
            details = self._client.get_job_info(launch)
        if not details.status.is_terminal():
            return None
        return {"SUCCEEDED": 0, "STOPPED": REQUEUE}.get(details.status.value, max(details.driver_exit_code or 1, 1))

    def lines(self, launch: str) -> Iterator[str]:
        """What the launch prints, from its beginning until it ends."""
        seen = 0
        while True:
            ended = self.exit_code(launch) is not None
            with self._talking():
                text = self._client.get_job_logs(launch)
            whole = text if ended else text[: text.rfind("\n") + 1]
            yield from (line for line in whole[seen:].splitlines() if not _is_rays(line))
            seen = max(seen, len(whole))
            if ended:
                return
            time.sleep(POLL_SECONDS)

    def stop(self, launch: str) -> None:
        with self._talking():
            self._client.stop_job(launch)


def _is_rays(line: str) -> bool:
    return "Runtime env is setting up" in line or line.startswith("Running entrypoint for job")
