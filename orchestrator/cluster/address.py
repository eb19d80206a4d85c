"""Refuses a cluster's address at once where Ray would try for minutes."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from orchestrator.errors import InputError

CONNECT_SECONDS = 5
_PORTS = {"http": 80, "https": 443}


def require_listening(address: str) -> None:
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or _PORTS.get(parts.scheme)
        if not parts.hostname or not port:
            raise ValueError
        with socket.create_connection((parts.hostname, port), CONNECT_SECONDS) as connection:
            is_web = not parts.scheme and _answers_http(connection)
    except ValueError:
        raise InputError(f"'{address}' is not a cluster's address; give HOST:PORT as `ray start` printed it.") from None
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({error.strerror or 'timed out'}); "
            "check the address and that its head is up."
        ) from None
    if is_web:
        raise InputError(
            f"{address} is a web server, such as Ray's dashboard; "
            f"`run` takes the head's own port (usually 6379), and `submit` takes http://{address}."
        )


def _answers_http(connection: socket.socket) -> bool:
    with suppress(OSError):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.recv(5) == b"HTTP/"
    return False


def refusal(address: str, error: Exception) -> InputError:
    text = " ".join(str(error).split())
    if any(
        sign in f"{type(error).__name__} {text}".lower()
        for sign in ("authenticat", "unauthorized", "forbidden", "token")
    ):
        return InputError(
            f"the Ray cluster at {address} does not accept this token; "
            "set RAY_AUTH_TOKEN and RAY_AUTH_MODE as they are on its head."
        )
    return InputError(f"cannot use the Ray cluster at {address}: {text[:300]}")
