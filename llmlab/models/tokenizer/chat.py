"""Chat templates. They come with a checkpoint, so they run in Jinja's immutable sandbox."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from llmlab.errors import CheckpointError, LlmlabError

Messages = Sequence[Mapping[str, Any]]

_LONGEST = 2**24  # characters
_SLOWEST = 10.0  # seconds of the thread's own time, so a busy machine does not count
_DEADLINE = "llmlab.deadline"  # the dot keeps templates from reading or setting it
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_CUT = "LLMLAB_CONTINUES_HERE"  # marks the end of an unfinished answer in the rendered text


class ChatTemplate:
    """`origin` is the file that it came from. `tokens` has `bos_token`, `eos_token` and such."""

    def __init__(self, text: str, origin: str, tokens: Mapping[str, str]) -> None:
        self._text, self._origin, self._tokens = text, origin, tokens

    def render(self, messages: object, variables: Mapping[str, object]) -> str:
        """The prompt for the assistant's answer. If the last message is one, it is left open."""
        checked = _checked(messages)
        last = checked[-1]
        if last["role"] != "assistant" or "add_generation_prompt" in variables:
            return self._render(checked, {"add_generation_prompt": True, **variables})
        if not isinstance(last.get("content"), str):
            raise LlmlabError(
                "The last message is the assistant's, so the model would continue it, but its "
                "content is no string. Give one, or end on another role's message."
            )
        last["content"] += _CUT + " "
        whole = self._render(checked, {"add_generation_prompt": False, **variables})
        text, found, rest = whole.rpartition(_CUT)
        if not found:
            raise LlmlabError(
                f"The chat template in {self._origin} leaves out the assistant's last message, so "
                "the model cannot continue it. End on the user's message."
            )
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its messages

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """Compiled at first use, so that a broken template does not keep the model from loading."""
        try:
            sandbox = _Sandbox()
            guarded = _Guards().visit(sandbox.parse(self._text))
            return sandbox.from_string(guarded.set_environment(sandbox))
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise CheckpointError(
                f"The chat template in {self._origin} is not valid Jinja: {error}. Restore it, or "
                "pass a string."
            ) from None

    def _render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        template, parts, length = self._compiled, [], 0
        given = {"tools": None, "documents": None, **self._tokens, **variables}
        given[_DEADLINE] = time.thread_time() + _SLOWEST
        try:
            for part in template.generate(given, messages=messages):
                parts.append(part)
                length += len(part)
                _limit(length)
        except _RefusedError as error:
            raise LlmlabError(
                f"The chat template refuses these messages: {error}. Change them to suit."
            ) from None
        except jinja2.exceptions.SecurityError as error:
            raise CheckpointError(
                f"The chat template in {self._origin} was stopped by the sandbox: {error}. Do not "
                "trust it; pass a string instead."
            ) from None
        except Exception as error:  # a template's operators raise whatever Python's do
            raise LlmlabError(
                f"The chat template in {self._origin} failed on these messages, with "
                f"{type(error).__name__}: {error}. Check their keys and types, or pass a string."
            ) from None
        return "".join(parts)


def _checked(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise LlmlabError(
            f"A conversation is a list of messages such as {_EXAMPLE}, not {messages!r:.80}."
        )
    for index, message in enumerate(messages):
        match message:
            case {"role": str(), "content": str() | list()} | {"role": str(), "tool_calls": list()}:
                pass
            case _:
                raise LlmlabError(
                    f"Message {index} needs a role and a content, as in {_EXAMPLE}. It is "
                    f"{message!r:.80}."
                )
    return [dict(message) for message in messages]


class _RefusedError(Exception):
    """What a template raises on purpose."""


class _Generation(Extension):
    """`{% generation %}` marks text for training, and changes none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Guards(NodeTransformer):
    """Wraps loops and `~` in filters that limit time and size, which Jinja has no hook for."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through("llmlab.timed", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return self._through("llmlab.limited", node)

    def _through(self, name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The settings and helpers that templates are written against, which are transformers'."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        self.filters["tojson"] = _to_json
        self.filters["llmlab.timed"], self.filters["llmlab.limited"] = _timed, _limited
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda form: datetime.now().strftime(form)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)  # a macro that calls itself needs no loop
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(value, Sequence) and isinstance(times, int):
                _limit(len(value) * times)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _limit(left.bit_length() * right * 64)
        if operator == "*" and isinstance(left, int) and isinstance(right, int):
            _limit((left.bit_length() + right.bit_length()) * 64)
        return _limited(super().call_binop(context, operator, left, right))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: object) -> NoReturn:
    raise _RefusedError(str(reason).rstrip(".!"))


def _limit(size: int) -> None:
    if size > _LONGEST:
        raise jinja2.exceptions.SecurityError("it makes a value of absurd size")


def _limited(value: object) -> object:
    if isinstance(value, Sized):
        _limit(len(value))
    return value


@jinja2.pass_context
def _timed(context: Context, items: Iterable[object]) -> Iterator[object]:
    for item in items:
        _check_time(context)
        yield item


def _check_time(context: Context) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise jinja2.exceptions.SecurityError(f"it runs for more than {_SLOWEST:g} seconds")
