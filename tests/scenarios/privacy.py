"""Watches a launch for ports beyond loopback and for attempts to reach other hosts."""

import ipaddress
import time
from contextlib import suppress

import psutil

# Runs in every Python process of the launch. It notes and blocks what would leave the machine.
HOOK = """
import ipaddress, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in (None, "", "localhost", "::1") and not host.startswith("127."):
        with open({log!r}, "a") as log:
            print(event, host, sys.argv[0], file=log)
        raise OSError("blocked by the test")

sys.addaudithook(guard)
"""


def _is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def run_watched(project, *arguments):
    """Run the command without a network, assert that it keeps to itself, and return its output."""
    log, home = project.folder / "outside.txt", project.folder / "home"
    home.mkdir()
    project.write("hook/sitecustomize.py", HOOK.format(log=str(log)))
    from huggingface_hub.constants import HF_HUB_CACHE

    environment = dict(project.environment)
    for name in (
        "MLFLOW_DISABLE_TELEMETRY",
        "HF_HUB_DISABLE_TELEMETRY",
        "RAY_USAGE_STATS_ENABLED",
        "CI",
        "PYTEST_CURRENT_TEST",
    ):
        project.environment.pop(name, None)  # The product has to see to these itself.
    project.environment.update(
        PYTHONPATH=f"{project.folder / 'hook'}:{project.folder}",
        HOME=str(home),
        HF_HUB_CACHE=HF_HUB_CACHE,
        HF_ENDPOINT="http://127.0.0.1:1",
    )
    running = project.start(*arguments)
    project.environment = environment
    listening, peers, commands = set(), set(), set()
    while running.process.poll() is None:
        for process in running.descendants():
            with suppress(psutil.Error):
                commands.add(" ".join(process.cmdline()[:3]))
                for connection in process.net_connections():
                    if connection.raddr:
                        peers.add(connection.raddr.ip)
                    elif connection.status == psutil.CONN_LISTEN:
                        listening.add(connection.laddr.ip)
        time.sleep(0.5)
    output = running.finish()
    assert listening and all(map(_is_loopback, listening | peers)), listening | peers
    assert any("raylet" in command for command in commands)
    assert not [command for command in commands if "dashboard.py" in command or "monitor.py" in command]
    assert not log.exists(), log.read_text()
    assert {path.name for path in home.iterdir()} <= {".cache", ".config"}
    return output
