"""Runs an example from the manual, and checks the output that it shows.

Output is written as comment lines directly under an expression or a `print`. It gives whole lines
of what a notebook would display, wrapped anywhere, with `...` for a part that is left out. A
comment beside code is a remark, unless it starts like a verdict.

Words, sites, indices and settings must be exact. Only measured numbers, which vary by machine, may
be off by a quarter: a percentage, and a number after "about" or "KL".
"""

import ast
import contextlib
import io
import math
import re
import tokenize

VERDICT = re.compile(r"(Wrong|[+-]inf|NaN|Changed values) at |All finite|.*\b(fails|passes): ")
NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]\d+)?"
MEASURED = rf"(?:(?<=about )|(?<=KL )){NUMBER}|{NUMBER}(?=%)"
GAP = r"\s*(?:\.\.\.|…)\s*"
NOT_IN_A_WORD = r"(?:(?<!\w)|(?!\w))"  # so that "token 1 ..." does not match "token 12"


def shown_outputs(source):
    """The output that `source` shows, by the last line of the statement that gives it."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}
    shown = {}
    for statement in ast.parse(source).body:
        end, lines = statement.end_lineno, []
        if end in comments and VERDICT.match(comments[end].string[2:]):
            lines.append(comments.pop(end).string[2:])
        below = end + 1
        while below in comments and comments[below].start[1] == 0:
            lines.append(comments.pop(below).string[2:])
            below += 1
        if lines:
            assert isinstance(statement, ast.Expr), f"This is under no expression: {lines[0]}"
            shown[end] = " ".join(lines)
    for comment in comments.values():
        assert not VERDICT.match(comment.string[2:]), f"This is under no expression: {comment.line}"
    return shown


def agrees(shown, output):
    pattern, figures = "", []
    for index, part in enumerate(re.split(f"({GAP}|{MEASURED})", shown)):
        if index % 2 == 0:
            pattern += r"\s+".join(map(re.escape, re.split(r"\s+", part)))
        elif re.fullmatch(GAP, part):
            pattern += f"{NOT_IN_A_WORD}.*?{NOT_IN_A_WORD}"
        else:
            pattern += f"({NUMBER})"
            figures.append(part)
    match = re.search(f"^{pattern}$", output, re.MULTILINE | re.DOTALL)
    return bool(match) and all(
        math.isclose(float(a.replace(",", "")), float(b.replace(",", "")), rel_tol=0.25)
        for a, b in zip(figures, match.groups(), strict=True)
    )


def run(source, name, variables):
    """Run `source` a statement at a time, and fail at the first whose output is not as shown."""
    shown = shown_outputs(source)
    for statement in ast.parse(source).body:
        if statement.end_lineno not in shown:
            exec(compile(ast.Module([statement], []), name, "exec"), variables)
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            value = eval(compile(ast.Expression(statement.value), name, "eval"), variables)
        output = printed.getvalue() if value is None and printed.getvalue() else repr(value)
        assert agrees(shown[statement.end_lineno], output), (
            f"{name} shows\n  {shown[statement.end_lineno]}\n"
            f"for `{ast.unparse(statement)}`, which gives\n  {output}"
        )
