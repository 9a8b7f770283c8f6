"""Plays the part of the page, for tests that need no browser."""

import json
import threading
from contextlib import contextmanager
from itertools import count

from ipywidgets.widgets.widget import _remove_buffers

_ids = count()


def send(view, action, **arguments):
    view._receive({"action": action, "id": (sent := str(next(_ids))), "arguments": arguments})
    return sent


def settle(view):
    """Waits for all but the check of the run, which most tests have no use for."""
    assert getattr(view, "_run", view)._hub.wait(120, background=False)


def verdict_of(view):
    """The state of a Verdict, or of a Lab's, once the run has been checked."""
    assert view.wait(120)
    return getattr(view, "_verdict", view)._shown


def act(view, action, **arguments):
    """The view's state once the action, and any run that follows from it, is done."""
    sent = send(view, action, **arguments)
    settle(view)
    assert view._shown["answered"] == sent
    return view._shown


def fetch(view, action, **arguments):
    """The name and the bytes of what the action sends to the page."""
    messages = []
    view.send = lambda content, buffers: messages.append((content, buffers[0]))
    assert act(view, action, **arguments)["notice"] == ""
    assert [content["last"] for content, _ in messages] == [False] * (len(messages) - 1) + [True]
    assert max(len(part) for _, part in messages) < 1e6
    return messages[0][0]["name"], b"".join(part for _, part in messages)


def wire_size(state):
    plain, _, buffers = _remove_buffers(state)
    return len(json.dumps(plain, allow_nan=False)) + sum(map(len, buffers))


@contextmanager
def paused_at(model, step, site="logits"):
    """Gives a function that returns once the next run is at `site` in that step.

    The run goes on at exit. The passes of a check, which follows a run, count as further steps.
    """
    passes, reached, go = count(), threading.Event(), threading.Event()

    def hook(tensor, name):
        if next(passes) == step:
            reached.set()
            assert go.wait(60)

    model.hook(site, hook).__enter__()  # it stays, since its leaving would start a new run
    try:
        yield lambda: reached.wait(60)
    finally:
        go.set()
