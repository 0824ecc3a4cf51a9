"""With this folder on PYTHONPATH, every Python process that imports torch finds simulated GPUs.

    PYTHONPATH=$PWD/tests/gpu/simulator reach run --workers 0

Processes that never import torch, as most of Ray's do not, pay nothing.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path


class _TorchLoader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, _target=None):
        if name == "torch" and (spec := PathFinder.find_spec(name, path)):
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def exec_module(self, module):
        super().exec_module(module)
        import simulated_gpu

        simulated_gpu.install()


def _run_the_next_sitecustomize():
    """Python runs only the first on the path."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if spec := PathFinder.find_spec("sitecustomize", others):
        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, _TorchLoader)
_run_the_next_sitecustomize()
