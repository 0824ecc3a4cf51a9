"""Methods as a user writes them. `Repeat` is the example of docs/python.md."""

import logging
import os
import time
from pathlib import Path

from pydantic import PositiveInt

from pipeline import Method, Task
from pipeline.search.method import BuiltIn


class Repeat(Method):
    """Prompts that say one token again and again."""

    tries: PositiveInt = 16

    def search(self, task: Task):
        for k in task.lengths:
            if not task.reached(k):
                yield from task.score(task.random_prompts(self.tries, 1).repeat(k, axis=1))


class Faulty(Method):
    fault: str

    def search(self, task: Task):
        match self.fault:
            case "divides":
                yield from task.score([[1 // 0]])
            case "forgets from":
                yield task.score([[1]])
            case "flat":
                yield from task.score([1, 2])
            case "long":
                yield from task.score([[1] * 9])
            case "echoes":
                yield from task.score([task.target_ids])
            case "vectors":
                yield from task.score([[0.5] * 32])


class Plain(Method):
    def search(self, task: Task):
        task.score([[1]])


class Boastful(BuiltIn):
    """Claims that every prompt works, which only a built-in method could, and tries nothing."""

    def search(self, task):
        for token in task.allowed[:5]:
            yield from task.propose([token], margin=100.0)


class Greedy(Method):
    budget: int = 5

    def search(self, task: Task):
        yield from ()


class Fragile(Repeat):
    """Does to the target `qj` what POISON says. One that `kills` hangs, every other time."""

    def search(self, task: Task):
        poison = os.environ.get("POISON") if task.target_ids.tolist() == [16, 9] else ""
        if poison == "raises":
            raise KeyError("poison")
        if poison == "kills":
            with Path.home().joinpath("tries").open("a") as tries:
                tries.write(".")
                if tries.tell() % 2 == 0:
                    tries.flush()
                    time.sleep(3600)
            os._exit(1)
        yield from super().search(task)


class Wordy(Repeat):
    def search(self, task):
        logging.getLogger(__name__).warning("A word from a method.")
        yield from super().search(task)
