"""How the threads of a worker wait for each other."""

import os


def thread_settings() -> dict[str, str]:
    """For the environment of a process that has yet to import torch. The user's own values win.

    OpenMP's threads spin by default. On a machine with any other work, a spinning thread takes the
    core that its partner needs, and two are then several times slower than one.
    """
    return {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}
