"""Train several models at once under FSDP.

`__init__.pyi` lists the public API, for type checkers and editors too. Each name's module is imported on first use.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

__version__ = "0.3.0"

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_MODULE_OF = {name.name: line.module for line in _STUB.body if isinstance(line, ast.ImportFrom) for name in line.names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'trainer' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
