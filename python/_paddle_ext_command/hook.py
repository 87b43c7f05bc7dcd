"""Every Python under `paddle-ext run` imports this as it starts. It waits until that one is a rank.

It imports little, since a module that is loaded here would hide one of the script's own.
"""

import os
import sys

from _paddle_ext_command import VARIABLE, is_rank

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _AfterImport:
    def __init__(self) -> None:
        self._is_importing = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # paddle_ext imports Paddle, and can't be used until its own import has ended.
        if self._is_importing or name not in ("paddle", "paddle_ext"):
            return None
        specs = (one.find_spec(name, path, target) for one in sys.meta_path if one is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_watch(module: "Any") -> None:
                del spec.loader.exec_module
                self._is_importing = True
                load(module)
                sys.meta_path.remove(self)
                _watch()

            spec.loader.exec_module = load_and_watch
        return spec


def _watch() -> None:
    """`spawn`, and some scripts, make a process a rank only after it has imported Paddle."""
    if not _start_if_rank():
        _after("paddle.distributed.spawn", "_set_trainer_env")
        _after("paddle.distributed.parallel", "_set_default_backend")


def _after(module: str, name: str) -> None:
    function = getattr(sys.modules[module], name)

    def call(*args: "Any") -> None:
        function(*args)
        _start_if_rank()

    setattr(sys.modules[module], name, call)


def _start_if_rank() -> bool:
    if is_rank() and not _started and VARIABLE in os.environ:
        _started.append(True)
        from paddle_ext.distributed._hooks import rank

        rank.start(os.environ[VARIABLE])
    return bool(_started)


_started: list[bool] = []
sys.meta_path.insert(0, _AfterImport())
