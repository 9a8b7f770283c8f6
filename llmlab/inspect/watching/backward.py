"""Watches backward passes."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd.function import BackwardCFunction

from llmlab.inspect.watching import modes
from llmlab.inspect.watching.calls import TorchCall
from llmlab.inspect.watching.graph import Maker, Node, Timeline, in_backward_pass, nodes_of, op_of
from llmlab.inspect.watching.observer import Func, Observer
from llmlab.inspect.watching.ops import Op, Role
from llmlab.inspect.watching.patches import intercepting
from llmlab.inspect.watching.places import NO_MODULE, parameter_places
from llmlab.inspect.watching.record import Log, Place, Scene, Step
from llmlab.inspect.watching.tensors import UNREADABLE, floats, unobserved, wait_for
from llmlab.inspect.watching.tracker import Tracker

_LEAF = "an input", NO_MODULE  # a tensor that takes a gradient, and is none of the parameters
# Under a dispatch mode these derivatives use another formula, which gives other bits, or are not
# compiled. They run without it, and count as one op.
_SHY = re.compile("Prod|Cumprod|Linalg|CompiledFunction")


class Backward:
    """Without `log.backward`, it only counts the passes that go unwatched."""

    def __init__(
        self, places: dict[nn.Module, Place], tracker: Tracker, log: Log, known: modes.Known
    ) -> None:
        self._places, self._tracker, self._log, self._known = places, tracker, log, known
        self._timelines: dict[int, Timeline] = {}  # by thread
        self._makers: dict[Node, Maker] = {}  # for the backward passes that are running

    @contextmanager
    def attached(self) -> Iterator[None]:
        with intercepting(torch.autograd, "_engine_run_backward", self._backward):
            yield

    def note(self, scene: Scene | None, op: str = "") -> None:
        """The nodes that are made from now on belong to this scene and op."""
        timeline = self._timelines.get(thread := threading.get_ident())
        if timeline is None:
            timeline = self._timelines[thread] = Timeline()
        timeline.note(None if scene is None else Maker(scene.step, scene.place, op))

    def current_step(self) -> Step:
        """The step whose backward pass is running."""
        maker = self._makers.get(torch._C._current_autograd_node())
        return maker.step if maker else self._log.last_step()

    def _backward(self, run: Func, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or any(map(is_fake, roots)):  # a compiler is tracing
            return run(roots, *args, **kwargs)
        nodes, parameters = nodes_of(roots), parameter_places(self._places)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        # A graph is nearly always differentiated by the thread that built it.
        timeline = self._timelines.get(threading.get_ident())
        timeline = timeline or next(iter(self._timelines.values()), Timeline())
        makers = {node: maker for node in nodes if (maker := timeline.maker(node))}
        if not makers and not any(id(leaf) in parameters for leaf in leaves):
            return run(roots, *args, **kwargs)
        nested = in_backward_pass()  # as in reentrant checkpointing
        self._log.passes["backward"] += not nested
        if not self._log.backward:
            return run(roots, *args, **kwargs)

        steps = [maker.step for maker in makers.values()] or [self._log.last_step()]
        step = max(steps, key=lambda step: step.number)
        observers: dict[int, tuple[Node, Observer]] = {}  # autograd has a thread for each device

        def observer() -> Observer:
            node, thread = torch._C._current_autograd_node(), threading.get_ident()
            if thread not in observers or observers[thread][0] is not node:
                scene = self._scene(node, step, parameters)
                observers[thread] = node, Observer(self._tracker, self._log, scene)
            return observers[thread][1]

        self._makers |= makers
        try:
            with ExitStack() as stack:
                for node in nodes:
                    self._hook(node, observer, stack)
                if not nested:
                    stack.enter_context(modes.DispatchMode(observer, self._known))
                out = run(roots, *args, **kwargs)
        finally:
            for node in makers:
                self._makers.pop(node, None)
        if not nested:
            # Reentrant checkpointing hides parameters from the graph, so all are read.
            ours = [weight for part in self._places for weight in part.parameters(recurse=False)]
            leaves = list({id(x): x for x in leaves + ours}.values())
            self._account_for_gradients(step, leaves if kwargs.get("accumulate_grad") else [], out)
            with unobserved(), suppress(*UNREADABLE):
                for loss in floats(roots):
                    self._tracker.admit_loss(Scene(step, NO_MODULE), loss)
        return out

    def _scene(self, node: Node, step: Step, parameters: dict[int, tuple[str, Place]]) -> Scene:
        if hasattr(node, "variable"):
            name, place = parameters.get(id(node.variable), _LEAF)
            return Scene(step, place, "backward", parameter=name, node=id(node))
        step, place, op = self._makers.get(node, (step, NO_MODULE, ""))
        op = op or ("backward" if node is None else op_of(node))
        return Scene(step, place, "backward", op, node=id(node))

    def _hook(self, node: Node, observer: Func, stack: ExitStack) -> None:
        """For the nodes whose work the dispatch mode may not see."""
        dropped: list[Any] = []

        def before(given: object) -> None:
            dropped.extend(modes.drop_dispatch_modes())

        def after(results: object, given: object) -> None:
            op = Op(observer().scene.subject, Role.COMPUTE)
            observer().see(TorchCall(op, None, (given,), {}), results)
            modes.restore_dispatch_modes(dropped)

        def check(results: object, given: object) -> None:
            scene = observer().scene
            with unobserved(), suppress(*UNREADABLE):
                for x in floats(results):
                    self._tracker.account_for(scene, scene.subject, x)

        if _SHY.match(node.name()):
            stack.enter_context(node.register_prehook(before))
            stack.enter_context(node.register_hook(after))
        elif isinstance(node, BackwardCFunction):  # written in Python, perhaps around a kernel
            stack.enter_context(node.register_hook(check))

    def _account_for_gradients(self, step: Step, leaves: list[Tensor], returned: object) -> None:
        parameters, bad = parameter_places(self._places), 0
        gradients = [(parameters.get(id(leaf)), leaf.grad) for leaf in leaves]
        for owner, gradient in [*gradients, (None, returned)]:
            wait_for(gradient)
            name, place = owner or _LEAF
            scene = Scene(step, place, "backward", parameter=name)
            with unobserved(), suppress(*UNREADABLE):
                for x in floats(gradient):
                    labels = self._tracker.account_for(scene, "backward", x)
                    self._tracker.ledger.escape(step, labels)
                    bad += bool(labels and owner)
        if bad:
            self._log.bad_gradients[step.number] = bad
