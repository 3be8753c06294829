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


def debug(message: str, *args: object) -> None:
    if logger := _logger():
        logger.debug(message, *args)


def info(message: str, *args: object) -> None:
    if logger := _logger():
        logger.info(message, *args)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the user's line that called into jitcache."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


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
            print(f"jitcache: {message}", file=sys.stderr)
