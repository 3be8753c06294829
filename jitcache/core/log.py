"""The `jitcache` logger and warnings, without importing `logging` for a program that has no use for it."""

from __future__ import annotations

import os
import sys
import warnings
from typing import TYPE_CHECKING

from jitcache.core.config import settings
from jitcache.errors import CacheWarning

if TYPE_CHECKING:
    import logging

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
#: The control characters, and those that reverse the direction of text.
_CONTROLS = (*range(9), *range(11, 32), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
_DEBUG, _INFO = 10, 20
_handler: logging.Handler | None = None
_level: int | None = None
#: The topics that have had their warning.
_warned: set[object] = set()


def _logger() -> logging.Logger | None:
    """The logger, set to the level of `JITCACHE_LOG`, or None if nothing could be listening."""
    global _handler, _level
    level = settings().log_level
    if level is None and "logging" not in sys.modules:
        return None
    import logging

    logger = logging.getLogger("jitcache")
    if level != _level:
        _level = level
        if _handler:
            logger.removeHandler(_handler)
        logger.setLevel(level or logging.NOTSET)
        if level is not None:
            _handler = logging.StreamHandler()
            _handler.setFormatter(logging.Formatter("jitcache: %(message)s"))
            logger.addHandler(_handler)
    return logger


def printable(text: str) -> str:
    """The text with Python's escapes for the characters that could command a terminal. Tabs and line feeds stay."""
    return text if text.isprintable() else text.translate(_ESCAPES)


def _write(level: int, message: str, args: tuple[object, ...]) -> None:
    if (logger := _logger()) and logger.isEnabledFor(level):
        logger.log(level, "%s", printable(message % args if args else message))


def debug(message: str, *args: object) -> None:
    _write(_DEBUG, message, args)


def info(message: str, *args: object) -> None:
    _write(_INFO, message, args)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the user's line that called into jitcache."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), category, stacklevel=level)


def warn_about_cache(topic: object, message: str) -> None:
    """Issue a `CacheWarning`, once in a process for each `topic`, such as a folder.

    It never raises, even under `-W error`, since a cache must not fail a build.
    """
    debug("%s", message)
    if topic not in _warned:
        _warned.add(topic)
        try:
            warn(message, CacheWarning)
        except CacheWarning:
            print(f"jitcache: {printable(message)}", file=sys.stderr)
