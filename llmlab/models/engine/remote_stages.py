"""The notebook's side of a model's stages on Ray nodes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from llmlab.errors import NodeError, OutOfMemoryError
from llmlab.models.engine.relay import Leg, Remote
from llmlab.models.engine.stage import Job, Stage
from llmlab.models.forward.state import State
from llmlab.models.program.hooks import hooks_within
from llmlab.models.program.program import Program
from llmlab.models.weights.sharing import Overlay
from llmlab.nodes import cluster
from llmlab.nodes.link import Link, gather
from llmlab.nodes.travel import any_lost, recall, whereabouts
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit


class RemoteStages:
    """Every pass tells a node its program and edits, so one that has missed a change catches up."""

    def __init__(self, stage: Stage) -> None:
        self.tenancy, self._stage = cluster.Tenancy(), stage

    def prepare(self, job: Job, leg: Leg) -> tuple[Link, Remote]:
        own = job._replace(hooks=hooks_within(job.hooks, job.program, leg.units))
        return self._proved(leg.node, leg.units), partial(Stage.run, self._stage, own)

    def check_room(self, program: Program) -> None:
        for node in program.nodes:
            self._link(program, node).call(Stage.check_room, self._stage, program)

    @contextmanager
    def changing(self, old: Program | None, new: Program, overlay: Overlay) -> Iterator[None]:
        """The nodes of `new` load first. If they or the `with` block fail, all go back to `old`."""
        was = self._stage.store.overlay
        touched = [*new.nodes, *(old.nodes if old else ())]
        try:
            if new.nodes:
                links = [self._link(new, node) for node in new.nodes]
                gather([(link, Stage.follow, (self._stage, new, overlay)) for link in links])
            yield
        except BaseException:
            if old is not None:
                self._post(touched, old, was)
            raise
        self._post([node for node in touched if node not in new.nodes], new, overlay)

    def withdraw(self, states: Mapping[State, Unit], new: Program) -> None:
        """Bring to this machine's RAM the states that are to change machine.

        One whose node has failed stays lost, and its run makes it again.
        """
        for state, unit in states.items():
            link, node = whereabouts(state), new.units[unit].device.node
            if link is None and node:
                state.move(HOST)
            elif link is not None and link.name != node:
                with suppress(NodeError):
                    recall(state)

    def deliver(self, states: Mapping[State, Unit], new: Program) -> None:
        """After a change. What fails here is tried again, and reported, by the next pass."""
        for state, unit in states.items():
            link = cluster.live_link(new.units[unit].device.node)
            if link is not None and state.nbytes and not any_lost([state]):
                with suppress(NodeError, OutOfMemoryError):
                    state.bytes_away = link.call(Stage.take_state, self._stage, state, unit)

    def close(self) -> None:
        """An actor that another model uses lives on, without this one's weights."""
        self.tenancy.end(at_once=True)
        for link in self._open_links(self.tenancy.names):
            link.post(Stage.empty, self._stage)

    def _open_links(self, nodes: Iterable[str]) -> list[Link]:
        links = filter(None, map(cluster.live_link, dict.fromkeys(nodes)))
        return [link for link in links if self._stage.store.checkpoint.is_open_on(link)]

    def _post(self, nodes: Iterable[str], program: Program, overlay: Overlay) -> None:
        """Without waiting, since such a node may be the one that has failed."""
        for link in self._open_links(nodes):
            link.post(Stage.follow, self._stage, program, overlay)

    def _link(self, program: Program, node: str) -> Link:
        return self._proved(node, [u for u, on in program.units.items() if on.device.node == node])

    def _proved(self, node: str, units: Iterable[Unit]) -> Link:
        link = self.tenancy.link(node)
        self._stage.store.checkpoint.prove(link, units)
        return link
