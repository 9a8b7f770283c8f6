"""Translates the names in a dump to ours."""

import re
from collections.abc import Iterable, Mapping

from llmlab.errors import LlmlabError, unknown
from llmlab.models.architecture.sites import canonical

_EXAMPLE = 'names={"h{block}.out": "blocks.{block}.resid_post"}'


def translate(theirs: Iterable[str], names: Mapping[str, str | None] | None) -> dict[str, str]:
    """Their name for each of ours. Those that `names` maps to `None` are left out."""
    names = _checked(names)
    found: dict[str, str] = {}
    for name in theirs:
        ours = _translated(name, names)
        if ours in found:
            raise LlmlabError(
                f"The dump has two arrays for {ours}: {found[ours]!r} and {name!r}. Leave one out, "
                f"with names={{{name!r}: None}}."
            )
        if ours is not None:
            found[ours] = name
    return found


def check_known(found: Mapping[str, str], known: list[str], n_blocks: int) -> None:
    strangers = [ours for ours in found if ours not in known]
    if not strangers:
        return
    ours, theirs = strangers[0], found[strangers[0]]
    advice = [] if ours == theirs else [f"The dump calls it {theirs!r}."]
    block = re.match(r"blocks\.(\d{1,9})\.", ours)
    if block and int(block[1]) >= n_blocks:
        advice.append(f"This model's blocks are 0 to {n_blocks - 1}.")
    if len(strangers) > 1:
        advice.append(f"Unknown too: {len(strangers) - 1} more, such as {found[strangers[1]]!r}.")
    general = dict.fromkeys(re.sub(r"^blocks\.\d+\.", "blocks.N.", name) for name in known)
    advice.append(
        f"Translate names with {_EXAMPLE}, or leave an array out with names={{{theirs!r}: None}}. "
        f"A dump of this model can have: {', '.join(general)}."
    )
    # "blocks.0.q" is spelt more like "blocks.0.ln2" than like "blocks.0.attn.q", which it means.
    alike = [name for name in known if name.split(".")[-1] == ours.split(".")[-1]]
    raise unknown("site", ours, alike or known, " ".join(advice))


def _checked(names: object) -> Mapping[str, str | None]:
    if names is None:
        return {}
    if not isinstance(names, Mapping):
        raise LlmlabError(f"names must be a mapping, as in {_EXAMPLE}, not {names!r:.80}.")
    for theirs, ours in names.items():
        if not isinstance(theirs, str) or not isinstance(ours, str | None):
            problem = "each must be a string, though ours may be None"
        elif re.search("[{}]", f"{theirs} {ours}".replace("{block}", "")):
            problem = "the only placeholder is {block}"
        elif theirs.count("{block}") > 1:
            problem = "their name can have {block} only once"
        elif "{block}" in (ours or "") and "{block}" not in theirs:
            problem = "their name has no {block} to take the number from"
        else:
            continue
        raise LlmlabError(f"names maps {theirs!r} to {ours!r}, but {problem}. Write {_EXAMPLE}.")
    return names


def _translated(name: str, names: Mapping[str, str | None]) -> str | None:
    """An entry for this very name wins over one with `{block}`."""
    if name in names:
        ours = names[name]
        return ours and canonical(ours)
    for theirs, ours in names.items():
        pattern = r"0*([0-9]+)".join(map(re.escape, theirs.split("{block}")))
        if match := re.fullmatch(pattern, name):
            return ours and canonical(ours.replace("{block}", match[1]))
    return canonical(name)
