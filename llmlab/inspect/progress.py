"""A progress line for long searches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY = 1.0  # seconds; anything quicker shows nothing


@contextmanager
def progress_line(
    label: str, unit: str, show: bool, total: int | None = None
) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with a few words as each piece of work starts."""
    from tqdm.auto import tqdm

    with tqdm(
        desc=label, unit=unit, total=total, disable=not show, leave=False, delay=_DELAY
    ) as bar:

        def tick(words: str) -> None:
            bar.set_postfix_str(words[:70], refresh=False)
            bar.update()

        yield tick
