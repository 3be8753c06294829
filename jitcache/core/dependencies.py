"""What a build read, beyond its request. The toolchain reports it, and the cache watches it for changes."""

from collections.abc import Mapping
from typing import NamedTuple

#: The folders that a request names, by their role: `source`, `I0`, `I1`, `CPATH0` and so on.
Roots = Mapping[str, str]
#: The question, among `Dependencies.tool_searches`, of what the compiler's wrapper scripts choose to run.
ASK_SCRIPTS = "scripts"


class RootedPath(NamedTuple):
    """A path relative to the root through which it was reached, so that it stays valid when a project moves.

    With no root, `path` is absolute or relative to the working directory. A build makes thousands of these, so the
    methods avoid `os.path`, which would take most of the time.
    """

    root: str | None
    path: str

    def child(self, name: str) -> "RootedPath":
        return RootedPath(None, name) if name.startswith("/") else RootedPath(self.root, _join(self.path, name))

    def parent(self) -> "RootedPath":
        folder, slash, _ = self.path.rpartition("/")
        return RootedPath(self.root, folder or slash)

    def locate(self, roots: Roots) -> str:
        """The path on this machine."""
        if self.root is None:
            return self.path or "."
        return _join(roots[self.root], self.path) if self.path else roots[self.root]


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and folder != "/" else folder + name


class Dependencies(NamedTuple):
    """Everything outside the request that decided a build's result."""

    #: The user's files that were read, and the paths at which the search for one found nothing.
    files: tuple[RootedPath, ...] = ()
    absent: tuple[RootedPath, ...] = ()
    #: The same for the toolkit's and the host compiler's headers.
    system_files: tuple[RootedPath, ...] = ()
    system_absent: tuple[RootedPath, ...] = ()
    #: The part of `absent` that the user's own `__has_include` asked about.
    has_include_paths: tuple[RootedPath, ...] = ()
    #: The programs and libraries that did the work.
    tools: tuple[str, ...] = ()
    #: Copies of the source that the build wrote for debuggers.
    copies: tuple[str, ...] = ()
    #: The questions put to `toolchain.discovery.locate`, each with its answer.
    tool_searches: tuple[tuple[str, str | None], ...] = ()
    #: Environment variables that a wrapper script mentions.
    variables: tuple[str, ...] = ()
    #: Whether the binary holds paths, and so is right only for these roots and this working directory.
    pinned: bool = False
