"""Where building and the runtime meet: the modules and functions that users hold."""

# Version 1 of the pickles names these here, where a file of this name once was.
from jitcache.modules.module import load
from jitcache.modules.source import SourceModule, _restore

__all__ = ["SourceModule", "_restore", "load"]
