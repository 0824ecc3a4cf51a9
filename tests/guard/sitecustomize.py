"""Put on the PYTHONPATH of Ray's processes: blocks and records any reach beyond loopback."""

import os
import sys


def _guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host and host not in ("127.0.0.1", "::1", "localhost", b"127.0.0.1", b"localhost"):
        with open(os.environ["BLOCKED_HOSTS_FILE"], "a") as file:  # noqa: PTH123
            print(host, sys.argv[0], file=file)
        raise OSError(f"{host} is not on loopback")


sys.addaudithook(_guard)
