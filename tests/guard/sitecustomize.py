"""Put on the PYTHONPATH of Ray's processes: blocks and records any reach beyond loopback.

On a node that is told to, it also fills the disk as a model's folder is read.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(5_000_000)  # Collections would take a third of each process's imports.
atexit.register(gc.freeze)  # The last ones would take two seconds.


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


def _full_disk(event, arguments):
    if event == "open" and str(arguments[0]).endswith("config.json"):
        raise OSError(28, "No space left on device")


sys.addaudithook(_guard)
if os.environ.get("DISK_IS_FULL"):
    sys.addaudithook(_full_disk)
