"""The `reach` command in a process of its own, which starts in no time."""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil
import torch

from pipeline.cli.main import main

# A server that has imported torch once forks each driver. It must not import Ray, which reads its
# settings from the environment as it is imported.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        __name__,
        "pipeline.workflows.driver",
        "pipeline.workflows.study.plan",
        "pipeline.execution.executor",
        "pandas",  # which pyarrow would import in each driver
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.gpt2.tokenization_gpt2",
    ]
)


class Driver:
    def __init__(self, arguments, log, *surroundings):
        words = [str(argument) for argument in arguments]
        self.process = processes.Process(target=_drive, args=(words, log, *surroundings))
        self.process.start()
        self._log = Path(log)

    def output(self):
        return self._log.read_text()

    def family(self):
        """Its process and all that it has started, while it runs."""
        own = [psutil.Process(self.process.pid)] if self.process.is_alive() else []
        return [*own, *(child for each in own for child in each.children(recursive=True))]

    def signal(self, number):
        os.kill(self.process.pid, number)

    def status(self):
        self.process.join(240)
        return self.process.exitcode

    def ending(self, status):
        assert self.status() == status, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output()


@contextmanager
def driving(*arguments, env=os.environ, path=None, cwd=None):
    """`path` is a folder that the driver alone can import from."""
    with NamedTemporaryFile() as log:
        driver = Driver(arguments, log.name, dict(env), path, cwd)
        try:
            yield driver
        finally:
            with suppress(psutil.NoSuchProcess):  # Those of a private Ray would outlive it.
                for child in driver.family()[1:]:
                    child.kill()
            driver.process.kill()
            driver.process.join()


def _drive(arguments, log, environment, path, cwd):
    if cwd:
        os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if "BLOCKED_HOSTS_FILE" in environment:
        runpy.run_path(str(Path(__file__).parent / "guard" / "sitecustomize.py"))
    if path:
        sys.path.append(str(path))
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    torch.set_num_threads(1)
    main(arguments)
