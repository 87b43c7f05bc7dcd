"""`python script.py BITS SCRIPT ...` runs SCRIPT as Python would, and compresses its gradients.

It imports little, since a module that is loaded here would hide one of the script's own.
"""

from __future__ import annotations

import atexit
import builtins
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _say(line: str) -> None:
    if os.environ.get("PADDLE_TRAINER_ID", "0") == "0":
        print(f"paddle-ext: {line}", file=sys.stderr, flush=True)


class _AfterImport:
    """An import hook, which starts compression as soon as the script has imported Paddle."""

    def __init__(self, bits: int | None) -> None:
        self._bits, self._process = bits, os.getpid()
        self._is_importing = False
        self._automatic: Any = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # paddle_ext imports Paddle, and can't be used until its own import has ended.
        if self._is_importing or name not in ("paddle", "paddle_ext"):
            return None
        specs = (one.find_spec(name, path, target) for one in sys.meta_path if one is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_start(module: Any) -> None:
                del spec.loader.exec_module
                self._is_importing = True
                load(module)
                sys.meta_path.remove(self)
                self._start()

            spec.loader.exec_module = load_and_start
        return spec

    def _start(self) -> None:
        from paddle_ext.distributed._attach.automatic import Automatic

        self._automatic = Automatic(self._bits, _say)

    def summarise(self) -> None:
        # A forked data loader inherits the exit handlers.
        if os.getpid() == self._process:
            never = "nothing was compressed: the script did not import Paddle."
            _say(self._automatic.summary() if self._automatic else never)


def _main() -> None:
    hook = _AfterImport(int(sys.argv[1]) or None)
    sys.meta_path.insert(0, hook)
    atexit.register(hook.summarise)
    del sys.argv[:2]
    path = os.path.abspath(sys.argv[0])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    # Not runpy, which takes the script's module away again before threads and exit handlers end.
    loader, main = SourceFileLoader("__main__", path), type(sys)("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["_paddle_ext_script"], sys.modules["__main__"] = sys.modules["__main__"], main
    try:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        # Printed without this file's frames. Raising it again gives Python's own exit status.
        traceback = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.excepthook = lambda *_: None
        raise


if __name__ == "__main__":
    _main()
