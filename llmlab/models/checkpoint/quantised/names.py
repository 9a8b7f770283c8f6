"""Lists of modules in a quantiser's config. Each library has its own way to match a name."""

import fnmatch
import re
from collections.abc import Iterable

from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint.quantised.stated import Matcher


def listed(options: Config, *keys: str) -> list[str]:
    """The entries under all of these keys."""
    found: list[str] = []
    for key in keys:
        entries = options.values.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
            raise options.error(key, "must be a list of modules' names")
        found += entries
    return found


def as_transformers(entries: Iterable[str]) -> Matcher:
    """An entry is a regular expression, or else a glob, for whole parts of a dotted name."""
    patterns = [
        each if _is_plain_pattern(each) else re.escape(each).replace(r"\*", ".*")
        for each in entries
    ]
    return re.compile(rf"(?:^|\.)(?:{'|'.join(patterns) or '(?!)'})(?:\.|$)").search


def as_modelopt(entries: Iterable[str]) -> Matcher:
    """An entry is a glob for a module, or for one that contains it."""
    names = set(entries)
    globs = [fnmatch.translate(each) for each in names if "*" in each or "?" in each]
    pattern = re.compile("|".join(globs) or "(?!)")

    def matches(module: str) -> bool:
        parts = module.split(".")
        within = (".".join(parts[: end + 1]) for end in range(len(parts)))
        return any(name in names or pattern.match(name) for name in within)

    return matches


def as_compressed_tensors(options: Config, key: str) -> Matcher:
    """An entry is a module's name, or `re:` and a regular expression for its start."""
    names = set(listed(options, key))
    patterns = [regex(options, key, each[3:]) for each in names if each.startswith("re:")]
    return lambda module: module in names or any(each.match(module) for each in patterns)


def regex(options: Config, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise options.error(key, f"has {pattern!r:.80}, a bad pattern ({error})") from None


def _is_plain_pattern(entry: str) -> bool:
    """Whether it is a regular expression that can be joined with others."""
    try:
        re.compile(entry)
        re.compile(f"(?:{entry})|(?:{entry})")
    except re.error:
        return False
    return True
