"""Measures how far a short prompt can steer a language model.

The names in `__all__` are the public API, which docs/python.md explains. The modules behind them
are internal and may change. __init__.pyi lists the same names for editors and type checkers.
"""

from importlib import import_module
from typing import Any

_NAMES_BY_MODULE = {
    "analysis.query": "best_known compression convergence curve curve_best_known "
    "curve_by_passes differences least_k least_k_differences miss_rate trend",
    "api": "Summary run_study",
    "core.errors": "InputError RunError",
    "core.records": "Outcome",
    "goals.goal": "Goal",
    "search.method": "Method",
    "search.task": "Task",
    "settings.study": "Study",
    "settings.study_file": "load_study",
    "store.results": "load_outcomes",
    "workflows.study.solve": "solve",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    """Imports on first use, so that reading results does not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_MODULES[name]}"), name)
