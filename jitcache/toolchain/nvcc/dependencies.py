"""Which files a preprocessing run depended on, from what the host compiler says under `-v` and `-dI`."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping

from jitcache.core import scratch
from jitcache.core.dependencies import Dependencies, RootedPath, Roots
from jitcache.core.request import Request
from jitcache.toolchain.cxx.text import encode, readable
from jitcache.toolchain.nvcc.preprocessed import TEMPORARY, Enter, Include, Preprocessed
from jitcache.toolchain.options import SEARCH_VARIABLES
from jitcache.toolchain.search import Doubt, Search, Spot, may_embed

_END = "End of search list.\n"
_TRAILER = re.compile(r"^(?:COMPILER_PATH|LIBRARY_PATH|COLLECT_GCC_OPTIONS)=.*\n?", re.MULTILINE)
_WORD = re.compile(r"\"([^\"]*)\"|'([^']*)'|\S+")
#: How the toolkit's headers begin, for systems such as Debian that install them among all others.
_TOOLKIT_NAMES = re.compile(
    r"cu(?:da|b|rand|Complex|fft|sparse|solver)|nv|crt/|cccl/|thrust/|cooperative_groups|mma\.h|sm_\d"
    r"|(?:builtin|channel|device|driver|host|library|math|surface|texture|vector)_"
)
_CLOCK = re.compile(rb"\d\d:\d\d:\d\d|[A-Z][a-z][a-z] [ \d]\d \d{4}")


def diagnostics_only(stderr: str) -> str:
    """The output without what `-v` added. nvcc's own warnings come before that, and the compiler's after."""
    before, end, after = stderr.rpartition(_END)
    kept = [line for line in before.splitlines(True) if line.startswith("nvcc ") or ": warning: " in line]
    return "".join(kept) + _TRAILER.sub("", after) if end else stderr


class HostReport:
    """The host compiler's programs and include folders."""

    def __init__(
        self, stderr: str, arguments: list[str], roots: Roots, environ: Mapping[str, str], pycuda: str | None
    ) -> None:
        """`arguments` are those that it was run with. A folder that none of them names is its own."""
        self._roots = roots
        self._text = stderr.rpartition(_END)[0]
        quoted, _, angled = self._text.rpartition('#include "..." search starts here:\n')[2].partition(
            "#include <...> search starts here:\n"
        )
        for word in [word for word in arguments if word.startswith("@") and os.path.isfile(word[1:])]:
            arguments = [*arguments, *(m[1] or m[2] or m[0] for m in _WORD.finditer(readable(scratch.read(word[1:]))))]
        named = [re.sub(r"^-(?:I|isystem|iquote|idirafter|-include-directory)=?", "", word) for word in arguments]
        named += [folder for name in SEARCH_VARIABLES for folder in environ.get(name, "").split(os.pathsep)]
        self._named = {readable(encode(folder.rstrip("/"))) for folder in named}
        self._pycuda = pycuda
        # Messages were decoded for reading, so a folder whose name is not UTF-8 is recognised by how it reads.
        self._root_of = {readable(encode(path)): name for name, path in reversed(list(roots.items()))}
        self.pinned = False
        self._toolkit: set[str] = set()
        self.quoted = [self._folder(line[1:]) for line in quoted.splitlines()]
        self.angled = [self._folder(line[1:]) for line in angled.splitlines()]
        self.missing = [self._folder(f) for f in re.findall(r'(?m)^ignoring nonexistent directory "(.*)"$', self._text)]
        self._repeats = re.findall(r'(?m)^ignoring duplicate directory "(.*)"$', self._text)
        prefixes: dict[str, bool] = {roots["source"] + "/": False} if "source" in roots else {}
        for spot in (*self.quoted, *self.angled):
            path = spot.place.locate(roots)
            prefixes.update(dict.fromkeys((path + "/", os.path.realpath(path) + "/"), spot.system))
        self._prefixes = sorted(prefixes.items(), key=lambda item: -len(item[0]))

    def _is_users(self, path: str) -> bool:
        return path in self._root_of or path in self._named or not os.path.isabs(path)

    def _folder(self, path: str) -> Spot:
        path = path.rstrip("/") or "/"
        homes = (path, os.path.dirname(path)) if path.endswith("/cccl") else (path,)
        toolkit = any(os.path.isfile(os.path.join(home, "crt", "host_config.h")) for home in homes)
        if toolkit or path == self._pycuda:
            self._toolkit.update((path + "/", os.path.realpath(path) + "/"))
        if toolkit or path == self._pycuda or not self._is_users(path):
            self.pinned |= path in self._root_of
            return Spot(RootedPath(None, path), True)
        return Spot(RootedPath(self._root_of[path], "") if path in self._root_of else RootedPath(None, path), False)

    def shadows(self) -> list[Spot]:
        """The user's folders that were dropped as repeats of others."""
        used = {spot.place for spot in (*self.quoted, *self.angled)}
        named = [RootedPath(root, "") for root in self._roots if root != "source" and os.path.isdir(self._roots[root])]
        others = [spot for spot in map(self._folder, self._repeats) if not spot.system and spot.place not in used]
        return [*(Spot(place, False) for place in named if place not in used and not self._is_toolkit(place)), *others]

    def _is_toolkit(self, place: RootedPath) -> bool:
        return self._folder(place.locate(self._roots)).system

    def is_system(self, path: str, flagged: bool) -> bool:
        """gcc resolves a system header's symlinks, which can lead out of every include folder."""
        return next((system for prefix, system in self._prefixes if path.startswith(prefix)), flagged)

    def in_toolkit(self, path: str) -> bool:
        """Whether a system header is the CUDA toolkit's or PyCUDA's, and not the host compiler's or a third party's."""
        if "/usr/include/" in self._toolkit and path.startswith("/usr/include/"):
            return bool(_TOOLKIT_NAMES.match(path, len("/usr/include/")))
        return path.startswith(tuple(self._toolkit))

    def lasting_prefixes(self, temporary: str) -> list[tuple[str, bool]]:
        """What `is_system` goes by, but for the build's own folder."""
        return [item for item in self._prefixes if not item[0].startswith(temporary)]

    def tools(self) -> list[str]:
        """The real compiler behind any wrapper, and its preprocessor."""
        paths = re.findall(r'(?m)^COLLECT_GCC=(/.*)$|^ "?(/.*?)"? -(?:E|cc1) ', self._text)
        return [path for pair in paths for path in pair if path and os.path.isfile(path)]


# Answers about the system's headers, kept for the process. They only ever lead to a manifest, which is checked
# against the files when it is made, so one that is out of date costs that manifest and no more.
_system_looks: dict[Spot, bool] = {}
_system_aliases: set[tuple[str, str]] = set()
_recent_searches: deque[tuple[object, dict[Spot, bool]]] = deque(maxlen=4)
# Nothing lies beside a source that came as text.
_NO_FOLDER = Spot(RootedPath(None, TEMPORARY), False)


def forget_system() -> None:
    _system_looks.clear()
    _system_aliases.clear()
    _recent_searches.clear()


def _is_at(spot: Spot, path: str, search: Search) -> bool:
    pair = (search.path(spot), path)
    if pair[0] == path or pair in _system_aliases:
        return True
    same = os.path.samefile(*pair)
    if same and spot.system:
        _system_aliases.add(pair)
    return same


def _replay(text: Preprocessed, search: Search, forced: list[Spot], request: Request, folder: str) -> None:
    """Repeat each search that the compiler made, and make sure that it ends at the file that the compiler read."""
    stack: list[Spot] = [_NO_FOLDER]  # The folder of each open file.
    candidates: list[Spot] = []
    for event in text.events:
        if isinstance(event, Include):
            if event.name == request.path:
                found = search.look(Spot(RootedPath("source", ""), False), os.path.basename(event.name))
            elif not event.is_next:
                found = search.first(event.name, stack[-1] if event.quoted else None)
            candidates = search.every(event.name, [stack[-1]]) if event.is_next else [found] if found else []
        elif isinstance(event, Enter):
            if event.path.startswith("<"):  # Clang enters "<built-in>" as if it were a file.
                stack.append(stack[-1])
                continue
            path = folder + event.path.removeprefix(TEMPORARY) if event.path.startswith(TEMPORARY + "/") else event.path
            match = next((spot for spot in (*candidates, *forced) if _is_at(spot, path, search)), None)
            if match is None:
                raise Doubt(f"the search for {event.path} now ends elsewhere")
            home, their_home = match.parent(), RootedPath(None, path).parent().path or "."
            if not _is_at(home, their_home, search):  # gcc resolves a system header's symlinks.
                if not home.system:
                    raise Doubt(f"{event.path} is reached through a symlink")
                home = Spot(RootedPath(None, their_home), True)
            stack.append(home)
            candidates = []
        else:
            stack.pop()


def _searched(
    texts: list[Preprocessed], host: HostReport, forced: list[str], request: Request, roots: Roots, folder: str
) -> Search:
    search = Search(host.quoted, host.angled, roots, _system_looks)
    search.shadows = host.shadows()
    question = ([text.events for text in texts], host.quoted, host.angled, search.shadows, forced, roots, request.path)
    for asked, looked in _recent_searches.copy():
        # The same searches end the same way, if the user's folders hold the same names as they did.
        if asked == question and all(search.exists(spot) == found for spot, found in looked.items() if not spot.system):
            search.looked = dict(looked)
            return search
    here = Spot(RootedPath(None, ""), False)
    first = [*(search.first(name, here) for name in forced), search.first("stdc-predef.h", None)]
    for text in texts:
        _replay(text, search, list(filter(None, first)), request, folder)
    search.looked = {spot: found for spot, found in search.looked.items() if not spot.place.path.startswith(TEMPORARY)}
    _recent_searches.appendleft((question, dict(search.looked)))
    return search


def _check_clock(text: Preprocessed, sources: Iterable[bytes], environ: Mapping[str, str]) -> None:
    stamps = set(_CLOCK.findall(text.all_user_text()))
    if stamps:
        written = b"\n".join(sources)
        if "SOURCE_DATE_EPOCH" in environ and b"__TIMESTAMP__" not in written:
            return
        if re.search(rb"__(?:TIME|DATE|TIMESTAMP)__", written) or any(stamp not in written for stamp in stamps):
            raise Doubt("the source uses __TIME__, __DATE__ or __TIMESTAMP__")


def header_inputs(
    texts: list[Preprocessed], host: HostReport, forced: list[str], flags: str, request: Request, roots: Roots,
    environ: Mapping[str, str], folder: str,
) -> Dependencies:  # fmt: skip
    """`forced` are the names given to `-include`, and `flags` is the text of the command line."""
    if not host.angled:
        raise Doubt("the host compiler did not list its include folders")
    search = _searched(texts, host, forced, request, roots, folder)
    defines = "".join(f"#define {name} {value}\n" for name, value in request.defines)
    if "has_include" in flags.lower():
        raise Doubt("a compiler flag uses __has_include")
    search.follow_system_probes()
    search.follow_own_probes([request.source, defines], [Spot(RootedPath("source", ""), False)] if request.path else [])
    inputs = search.inputs(folder)
    written = [request.source, defines, f"#define FLAGS {flags}", *(text for _, text in request.headers)]
    own = [*map(encode, written), *(scratch.read(place.locate(roots)) for place in inputs.files)]
    if any(map(may_embed, own)):
        raise Doubt("the source uses #embed")
    for text in texts:
        _check_clock(text, own, environ)
    return inputs._replace(
        absent=(*inputs.absent, *(spot.place.child(".") for spot in host.missing if not spot.system)),
        system_absent=(*inputs.system_absent, *(spot.place.child(".") for spot in host.missing if spot.system)),
        pinned=host.pinned or any(text.self_naming for text in texts),
    )
