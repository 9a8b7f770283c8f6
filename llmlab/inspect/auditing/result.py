"""What `llmlab.audit` gives."""

import html
from dataclasses import astuple, dataclass, fields
from typing import TYPE_CHECKING

from llmlab.inspect.auditing.problems import WeightProblem

if TYPE_CHECKING:
    import pandas as pd

_MOST_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Audit:
    """The `problems` in a model's weights, after reading so many `tensors`.

    `unread` names the tensors that it could not judge, such as packed integers.
    """

    name: str
    tensors: int
    problems: tuple[WeightProblem, ...]
    unread: tuple[str, ...] = ()

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each problem."""
        import pandas as pd

        columns = [field.name for field in fields(WeightProblem)]
        return pd.DataFrame(map(astuple, self.problems), columns=columns)

    def __repr__(self) -> str:
        n = len(self.problems)
        lines = [f"{self.name}: {n or 'no'} problem{'s' * (n != 1)} in {self.tensors} tensors"]
        if self.unread:
            lines[0] += f". Not read: {len(self.unread):,} more, such as {self.unread[0]}"
        lines += map(str, self.problems[:_MOST_SHOWN])
        if n > _MOST_SHOWN:
            lines.append(f"and {n - _MOST_SHOWN} more, which are in .table")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        title, *lines = map(html.escape, repr(self).splitlines())
        return f"<p><b>{title}</b></p><ul>{''.join(f'<li>{line}</li>' for line in lines)}</ul>"
