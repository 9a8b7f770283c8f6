"""The user's own modules that a hook or a kernel imports on a node, from that node's disk.

Such a module does not travel, so the user is told, and it is imported again once it has changed.
"""

import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

generation = 0  # goes up whenever modules are forgotten
_imported: dict[str, tuple[Path, object]] = {}  # by name: its file, and what that was like


def is_loose(module: ModuleType) -> bool:
    """Whether it is a Python file outside the folders that packages are installed to."""
    file = getattr(module, "__dict__", {}).get("__file__")
    ours = module.__name__.partition(".")[0] == "llmlab"
    return not ours and isinstance(file, str) and _is_loose_file(file)


@contextmanager
def noticing(what: str) -> Iterator[None]:
    """Around a user's code."""
    count = len(sys.modules)
    try:
        yield
    finally:
        new = list(sys.modules.items())[count:] if len(sys.modules) > count else []
        loose = {name: m for name, m in new if isinstance(m, ModuleType) and is_loose(m)}
        for name, module in loose.items():
            file = Path(str(module.__file__))
            _imported[name] = file, _version(file)
        if loose:
            warnings.warn(
                f"{what} imported {', '.join(sorted({name.partition('.')[0] for name in loose}))} "
                "from that node's own disk, so it runs the code that is there, and not the "
                "notebook's. Keep the two the same.",
                stacklevel=1,
            )


def forget_changed() -> None:
    """All of them go if one has changed, since they may refer to each other."""
    global generation
    if any(_version(file) != then for file, then in _imported.values()):
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
        generation += 1


def _version(file: Path) -> object:
    return (
        (status.st_mtime_ns, status.st_size) if file.exists() and (status := file.stat()) else None
    )


@cache
def _is_loose_file(file: str) -> bool:
    path = Path(file).resolve()
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return path.suffix == ".py" and not any(
        path.is_relative_to(Path(folder).resolve()) for folder in installed
    )
