"""What every view is built on: its page, its messages, and its picture in a saved notebook."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.resources import files
from typing import Any, ClassVar

import anywidget
import traitlets
from IPython.display import display

from llmlab.errors import LlmlabError
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.model import Model
from llmlab.widgets.live.bench import Bench, bench_of
from llmlab.widgets.live.hub import Hub, Member, error_words
from llmlab.widgets.words import with_labels

_CHUNK = 2**19  # bytes of a file in one message
_SHEETS = ("common", "run", "verdict", "map", "routing", "split", "kernels", "export")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+)\.js";\n', re.MULTILINE)


def read_static(name: str) -> str:
    """The text of a script or style sheet that ships with the widgets."""
    return files("llmlab.widgets").joinpath("static", name).read_text("utf-8")


# All views carry the same sheet, so that it does not matter which one the page gets last.
STYLE = "".join(read_static(f"{name}.css") for name in _SHEETS)


def module(name: str) -> str:
    """A JavaScript module bundled with those that it imports, which the page cannot fetch."""
    parts: dict[str, str] = {}

    def read(each: str) -> None:
        source = read_static(f"{each}.js")
        for needed in _IMPORT.findall(source):
            read(needed)
        parts[each] = _IMPORT.sub("", source)

    read(name)
    return "\n".join(parts.values())


def clip(text: str, most: int = 2000) -> str:
    """Text that is fit to send: no longer than `most`, and with no half of a surrogate pair."""
    text = text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
    return text.encode(errors="replace").decode()


def show(widget: Any, view: "View", still: Callable[[], str] | None) -> None:
    """Display `widget`, which is `view` or holds it."""
    if view._member not in view._hub.views:
        words = f"This {type(widget).__name__} is closed, or its model is gone. Make another."
        display({"text/plain": words}, raw=True)
        return
    bundle = widget._repr_mimebundle_()
    display(bundle[0] if isinstance(bundle, tuple) else bundle, raw=True)
    if still is not None:
        view._hub.show_still(view._member, still)


class View(anywidget.AnyWidget):
    """The page gets `_shown`, and sends back actions, which the methods `_on_<action>` carry out.

    Each action has an id. Once `_shown` names it as answered, the page drops what it had assumed.
    An action's error is the view's notice, until the next action or a change of the model or run.
    A view with a method `_still` leaves that HTML in the saved notebook.
    """

    _css = STYLE
    _shown = traitlets.Dict().tag(sync=True)
    _needs_run = _needs_check = False
    _labels: ClassVar[Mapping[str, str]] = {}  # each field's label, by its name in error messages
    # A queued action replaces an earlier one of its name, unless these arguments differ.
    _by_arguments: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        self._hub, self._answered, self._notice, self._action_id = hub, "", "", ""
        self._noticed: object = None  # the hub's moment when the notice was given
        self.on_msg(lambda _, message, __: self._receive(message))
        self._member = Member(
            needs_run=self._needs_run,
            needs_check=self._needs_check,
            sync=self._sync,
            fail=self._fail,
            send=self.send,
            close=self.close,
            still=getattr(self, "_still", None),
        )
        hub.join(self._member)

    def wait(self, timeout: float | None = None) -> bool:
        """Let the run, its check and any other work finish. False means a `timeout`."""
        return self._hub.wait(timeout)

    def close(self) -> None:
        """Remove the view. With a model's last view, its thread and its traces go too."""
        if hasattr(self, "_member") and self._member in self._hub.views:
            self._hub.leave(self._member)
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        return f"<llmlab.widgets.{type(self).__name__}>"

    def _ipython_display_(self) -> None:
        show(self, self, self._member.still)

    def _state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _sync(self) -> None:
        if self._noticed != self._hub.moment:  # it was about a state that has passed
            self._notice = ""
        self._publish(self._state())

    def _publish(self, state: Mapping[str, Any]) -> None:
        self._shown = {
            **state,
            "answered": self._answered,
            "notice": clip(with_labels(self._notice, self._labels)),
            "hub": self._hub.name,
            "model": clip(self._hub.model_name, 200),
        }

    def _fail(self, error: BaseException) -> None:
        self._notice, self._noticed = error_words(error), self._hub.moment
        self._publish({**(self._shown or {"empty": True}), "failed": True})

    def _receive(self, message: Mapping[str, Any]) -> None:
        if "visible" in message:
            self._hub.note_visible(self._member, message["visible"])
            return
        action, arguments = message["action"], message.get("arguments", {})
        target = tuple(str(arguments.get(name)) for name in self._by_arguments.get(action, ()))
        job = partial(self._carry_out, message.get("id", ""), action, arguments)
        self._hub.worker.submit((id(self), action, target), job)

    def _carry_out(self, action_id: str, action: str, arguments: Mapping[str, Any]) -> None:
        self._action_id, self._notice = action_id, ""
        try:
            self._hub.catch_up()
            getattr(self, f"_on_{action}")(**arguments)
        except Exception as error:  # a traceback would go to a log that nobody reads
            self._notice = error_words(error)
        self._answered = action_id
        self._hub.catch_up()  # with what the action itself has changed
        self._noticed = self._hub.moment
        self._hub.changed()

    def _on_dismiss(self) -> None:
        """Any action clears the notice."""

    def _deliver(self, name: str | None, data: bytes) -> None:
        """Send a file to the page that asked for it, or without a `name`, text to its clipboard."""
        starts = range(0, len(data), _CHUNK)
        for start in starts:
            message = {"to": self._action_id, "name": name, "last": start == starts[-1]}
            self.send(message, [data[start : start + _CHUNK]])


def member_of(view: View) -> Member:
    """What other code may know of a view."""
    return view._member


class ModelView(View):
    _hub: Bench

    def __init__(self, model: Model, prompt: str | None = None) -> None:
        super().__init__(bench_of(type(self).__name__, model, prompt))

    def _require_trace(self) -> TraceRecord:
        if (trace := self._hub.runner.current) is None:
            raise LlmlabError("There is no run under the present settings yet. Press Run.")
        return trace
