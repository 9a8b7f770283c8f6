"""Finds installed fonts for the characters that matplotlib's own font lacks."""

from functools import cache

from matplotlib import font_manager, ft2font
from matplotlib.text import Text

_PLACEHOLDERS = ("lastresort", "adobeblank", "notdef")  # these map characters to boxes or blanks


def can_draw(character: str) -> bool:
    return _in_default(character) or _fallback(character) is not None


def add_fallbacks(text: Text) -> None:
    """Extend a text's font families, so that all of its characters are drawn."""
    found = [_fallback(c) for c in text.get_text() if c.isprintable() and not _in_default(c)]
    if extra := [family for family in found if family]:
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *extra])))
        text.set_fontweight("normal")  # few such fonts have a bold, and matplotlib would complain


def _in_default(character: str) -> bool:
    return ord(character) in _characters(font_manager.findfont(font_manager.FontProperties()))


@cache
def _characters(font_file: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font_file).get_charmap())


@cache
def _fallback(character: str) -> str | None:
    """The family of the first installed font that has an outline for the character."""
    for path, family in _installed():
        if ord(character) in _characters(path) and _has_outline(path, character):
            _register(path)
            # A family's name is all that a text can ask for, and it may lead to another file.
            chosen = font_manager.findfont(font_manager.FontProperties(family=[family]))
            if ord(character) in _characters(chosen):
                return family
    return None


@cache
def _installed() -> list[tuple[str, str]]:
    """Files and their families, sans-serif first. matplotlib's list misses newer fonts."""
    fonts = []
    for path in font_manager.findSystemFonts():
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):  # a file that FreeType cannot read
            continue
        plain = font.family_name.lower().replace(" ", "")
        if font.scalable and not any(name in plain for name in _PLACEHOLDERS):
            fonts.append((path, font.family_name))
    return sorted(fonts, key=lambda font: ("Sans" not in font[1], "Mono" in font[1], font))


def _has_outline(path: str, character: str) -> bool:
    """Colour emoji fonts have pictures in place of outlines, and matplotlib would draw nothing."""
    font = ft2font.FT2Font(path)
    try:
        font.load_char(ord(character))
    except RuntimeError:
        return False
    return len(font.get_path()[0]) > 0


@cache
def _register(path: str) -> None:
    if all(entry.fname != path for entry in font_manager.fontManager.ttflist):
        font_manager.fontManager.addfont(path)
