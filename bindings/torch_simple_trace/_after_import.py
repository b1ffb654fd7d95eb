"""Runs code once a module is imported, without importing it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

Action = Callable[[ModuleType], None]


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Action]] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        actions = self.waiting.pop(fullname, None)
        if actions is None:
            return None
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            # Keep waiting, because a caller may look for a module without then importing it.
            self.waiting[fullname] = actions
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            for action in self.waiting.pop(module.__name__, []):
                action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def after_import(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(action)
