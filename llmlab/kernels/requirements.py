"""Whether an optional library can be used, and if not, how to get it."""

import importlib
import importlib.util


def import_problem(module: str, extra: str | None, *, look_only: bool = False) -> str | None:
    """With `look_only` the module is not imported, which can take seconds."""
    if importlib.util.find_spec(module) is None:
        command = f'pip install ".[{extra}]"' if extra else "pip install ."
        return f"needs {module}, which is not installed (in llmlab's folder: {command})"
    if not look_only:
        try:
            importlib.import_module(module)
        except Exception as error:  # such as a missing shared library
            return f"needs {module}, which fails to import ({error})"
    return None
