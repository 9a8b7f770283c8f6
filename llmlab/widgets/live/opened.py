"""The block that is open under the activation map."""

from llmlab.inspect.zooming.zoom import zoom_in
from llmlab.inspect.zooming.zoom_record import PATTERN, ZoomRecord
from llmlab.models.model import Model
from llmlab.placement.units import Unit
from llmlab.widgets.live.hub import Hub, error_words
from llmlab.widgets.live.runner import Runner
from llmlab.widgets.live.worker import Cancelled


class Opened:
    def __init__(self, model: Model, hub: Hub, runner: Runner) -> None:
        self.unit: Unit | None = None
        self.site: str | None = None  # None leaves the choice to the zoom
        self.head: int | None = None
        self.zoom: ZoomRecord | None = None
        self.error = ""
        self._model, self._hub, self._runner = model, hub, runner

    @property
    def current(self) -> bool:
        """Whether it is of the run on display, which may since have got further."""
        zoom, trace = self.zoom, self._runner.current
        if zoom is None or trace is None:
            return False
        return zoom.run.steps[0] is trace.steps[0]

    def open(self, unit: Unit | None, site: str | None = None) -> None:
        self.site, self.head = site, None
        if unit != self.unit:
            self.unit, self.zoom = unit, None
        self.update()

    def update(self) -> None:
        self.error = ""
        if self._runner.trace is None:
            self.zoom = None
        elif self.unit is not None and not (self.zoom and self.zoom.run is self._runner.trace):
            self._hub.worker.submit("zoom", self._replay, heavy=True)

    def shown_site(self) -> str:
        """A swap of kernels may have hidden the one picked."""
        assert self.zoom is not None
        return self.zoom.chosen_site(self.site if self.site in self.zoom.rows else None)

    def shown_head(self) -> int | None:
        assert self.zoom is not None
        if PATTERN not in self.zoom.summaries:
            return None
        if self.head is not None:
            return self.head
        name = self.shown_site()
        return self.zoom.first_head(name if self.zoom.summaries[name].by_key else PATTERN)

    def _replay(self) -> None:
        unit, trace, number = self.unit, self._runner.trace, self._runner.number
        if unit is None or trace is None or (self._runner.stale and self._runner.running):
            return

        def tick(_: str) -> None:
            self._hub.worker.breathe()
            if (self.unit, self._runner.number) != (unit, number):
                raise Cancelled

        try:
            self.zoom = zoom_in(self._model, trace, unit, 0, tick)
        except Exception as error:
            self.zoom, self.error = None, error_words(error)
        self._hub.refresh()
