"""`llmlab.Lab`."""

import html
import io
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path

import ipywidgets as widgets

from llmlab.errors import LlmlabError
from llmlab.inspect.trace import Trace
from llmlab.inspect.tracing import check_model, trace
from llmlab.models.model import Model
from llmlab.placement.units import runs
from llmlab.widgets.controls import Controls, field

_PROMPT = "This is a description of what a banana is:"
_GOOD, _BAD, _NEUTRAL = "#009E73", "#D55E00", "#888888"


class Lab(widgets.VBox):  # type: ignore[misc]
    """Change kernels, devices and dtypes on the live model, and see the run again at once.

        llmlab.Lab(model, "Hello")

    `trace` is the run on display.
    """

    def __init__(self, model: Model, prompt: str | None = None) -> None:
        check_model("Lab", model)
        if not isinstance(prompt, str | None):
            raise LlmlabError(f"Lab takes one string as its prompt, not {prompt!r:.80}.")
        self.trace: Trace | None = None
        self._model, self._busy = model, False
        self._controls = Controls(model, self._act)
        self._prompt = field(widgets.Textarea, "Prompt", 0, rows=1, continuous_update=False)
        self._prompt.value = _PROMPT if prompt is None else prompt
        self._prompt.layout = widgets.Layout(flex="1 1 300px")
        self._length = field(widgets.BoundedIntText, "New tokens", 150, value=16, max=10**6)
        self._file = field(widgets.Text, "File", 220, value="llmlab.png")
        self._run_button = widgets.Button(description="Run", button_style="primary")
        self._save_button = widgets.Button(description="Save PNG")
        self._state, self._notice, self._verdict, self._saved = (widgets.HTML() for _ in range(4))
        self._picture = widgets.Image(format="png", layout={"width": "100%", "max_width": "1000px"})

        self._run_button.on_click(lambda _: self._act(lambda: None))
        self._save_button.on_click(lambda _: self._save())
        wrap = {"flex_flow": "row wrap"}
        super().__init__(
            [
                widgets.HBox([self._prompt, self._length, self._run_button], layout=wrap),
                widgets.HBox(self._controls.all, layout=wrap),
                self._state,
                self._notice,
                self._verdict,
                self._picture,
                widgets.HBox([self._file, self._save_button, self._saved], layout=wrap),
            ],
            layout={"max_width": "1000px"},
        )
        self._listener = weakref.WeakMethod(self._changed_elsewhere)
        model._engine.listeners.append(self._listener)
        self._act(lambda: None)

    def close(self) -> None:
        """Stop following the model, and close every part."""
        for part in getattr(self, "children", ()):
            for widget in (*getattr(part, "children", ()), part):
                widget.close()
        if hasattr(self, "_listener") and self._listener in self._model._engine.listeners:
            self._model._engine.listeners.remove(self._listener)
        if hasattr(self, "comm"):
            super().close()

    def _act(self, change: Callable[[], object] | None) -> None:
        """Make a change and run again. Whatever happens, the controls end on the true state."""
        self._busy, self._notice.value = True, ""
        try:
            try:
                if change is not None:
                    change()
                    self._run()
            finally:
                self._refresh()
        except Exception as error:  # a callback's traceback would go to a log that nobody reads
            kind = "" if isinstance(error, LlmlabError) else f"{type(error).__name__}: "
            self._notice.value = _box(f"{kind}{error}", _BAD)
        finally:
            self._busy = False

    def _run(self) -> None:
        self.trace, self._saved.value = None, ""
        self._verdict.value = _box("Running…", _NEUTRAL)
        try:
            run = trace(self._model, self._prompt.value, max_new_tokens=self._length.value)
            self._picture.value = _png(run, dpi=150)
            self.trace = run
        finally:  # a picture of an earlier run must not pass for this one
            self._picture.layout.display = None if self.trace else "none"
            self._save_button.disabled = self.trace is None
            self._verdict.value = ""
        text = (
            f'<div style="white-space: pre-wrap; font-family: monospace"><span style="opacity: .6">'
            f"{html.escape(self._prompt.value)}</span>{html.escape(str(run.text))}</div>"
        )
        self._verdict.value = _box(run._verdict(), _BAD if run.onset else _GOOD, text)

    def _refresh(self) -> None:
        self._controls.sync()
        program = self._model._engine.program
        described = {
            name: f"{unit.device.label}, {program.settings.dtypes[name]}"
            + (f", {unit.bindings['attention'].kernel.backend}" if isinstance(name, int) else "")
            for name, unit in program.units.items()
        }
        parts = [f"<b>{units}</b> {html.escape(words)}" for units, words in runs(described)]
        self._state.value = f'<div style="line-height: 1.5">{" &emsp; ".join(parts)}</div>'

    def _changed_elsewhere(self) -> None:
        if not self._busy:
            self._act(None)
            self._notice.value += _box("The model has changed since this run. Press Run.", _NEUTRAL)

    def _save(self) -> None:
        assert self.trace is not None
        name = self._file.value.strip().removesuffix(".png") or "llmlab"
        try:
            for number in count(1):  # never over an earlier file
                path = Path(f"{name}{f'-{number}' if number > 1 else ''}.png").expanduser()
                if not path.exists():
                    break
            path.write_bytes(self._picture.value)
            self._saved.value = html.escape(f"Saved {path}")
        except (OSError, RuntimeError, ValueError) as error:
            self._saved.value = html.escape(f"Not saved: {error}")


def _png(run: Trace, dpi: int) -> bytes:
    buffer = io.BytesIO()
    run.plot().savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def _box(words: str, colour: str, markup: str = "") -> str:
    style = f"border-left: 4px solid {colour}; padding: 4px 10px; margin: 4px 0; line-height: 1.5"
    return f'<div style="{style}"><b>{html.escape(words)}</b>{markup}</div>'
