"""What every result that can fail has in common."""

import warnings
from typing import TYPE_CHECKING


class Checked:
    """A result that has passed or failed. A subclass gives `passed` and `_verdict`."""

    if TYPE_CHECKING:  # at run time, a dataclass would take this for its field's default

        @property
        def passed(self) -> bool: ...

    def _verdict(self) -> str:
        """What was found, in words."""
        raise NotImplementedError

    def assert_passed(self) -> None:
        """Raise an `AssertionError` that gives the verdict, unless `passed` is true."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self.passed:
            raise AssertionError(self._verdict())

    def __bool__(self) -> bool:
        if not self.passed:
            warnings.warn(
                f"This {type(self).__name__} did not pass, but as an object it is always true. "
                "Test `.passed`, or call `.assert_passed()`.",
                stacklevel=2,
            )
        return True
