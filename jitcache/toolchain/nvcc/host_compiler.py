"""What the host compiler prints under `-v`: its programs, and the folders that it searches for headers."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from jitcache.core import scratch
from jitcache.core.dependencies import RootedPath, Roots
from jitcache.toolchain.cxx.text import encode, readable
from jitcache.toolchain.nvcc.line_markers import Folders
from jitcache.toolchain.options import SEARCH_VARIABLES
from jitcache.toolchain.search import Location

_END = "End of search list.\n"
_TRAILER = re.compile(r"^(?:COMPILER_PATH|LIBRARY_PATH|COLLECT_GCC_OPTIONS)=.*\n?", re.MULTILINE)
_WORD = re.compile(r"\"([^\"]*)\"|'([^']*)'|\S+")
#: How the names of the toolkit's headers begin. Systems such as Debian install them in /usr/include with all others.
_TOOLKIT_NAMES = re.compile(
    r"cu(?:da|b|rand|Complex|fft|sparse|solver)|nv|crt/|cccl/|thrust/|cooperative_groups|mma\.h|sm_\d"
    r"|(?:builtin|channel|device|driver|host|library|math|surface|texture|vector)_"
)
#: Where one of NVIDIA's wheels has the headers of a library.
_WHEEL_FOLDER = re.compile(r"/nvidia/(?:cu\d+|cublas|cufft|curand|cusolver|cusparse|cudnn|nccl)/include$")
_GCC_FOLDER = re.compile(r"/c\+\+/|/lib(?:64)?/gcc/")
#: The C library's headers share their folder with those of third parties.
_LIBC_NAMES = re.compile(
    r"(?:assert|complex|ctype|errno|fcntl|fenv|inttypes|limits|locale|math|memory|pthread|sched|setjmp|signal"
    r"|std(?:int|io|lib)|strings?|time|uchar|unistd|wchar|wctype|sys/\w+)\.h"
)


def without_verbose_output(stderr: str) -> str:
    """Remove what `-v` printed. nvcc's own warnings come before that text, and the host compiler's come after it."""
    before, end, after = stderr.rpartition(_END)
    kept = [line for line in before.splitlines(True) if line.startswith("nvcc ") or ": warning: " in line]
    return "".join(kept) + _TRAILER.sub("", after) if end else stderr


def _named_folders(arguments: list[str], environ: Mapping[str, str]) -> set[str]:
    """Every word that may name an include folder, in the arguments, their response files and the environment."""
    words = list(arguments)
    for path in (word[1:] for word in arguments if word.startswith("@") and os.path.isfile(word[1:])):
        words += (match[1] or match[2] or match[0] for match in _WORD.finditer(readable(scratch.read(path))))
    named = [re.sub(r"^-(?:I|isystem|iquote|idirafter|-include-directory)=?", "", word) for word in words]
    named += [folder for name in SEARCH_VARIABLES for folder in environ.get(name, "").split(os.pathsep)]
    return {readable(encode(folder.rstrip("/"))) for folder in named}


class HostReport:
    """The host compiler's programs and include folders, read from the `stderr` of a run with these `arguments`.

    A system folder is the toolkit's, PyCUDA's, one of `system_folders`, or one that the host compiler searches unasked.
    """

    def __init__(
        self,
        stderr: str,
        arguments: list[str],
        roots: Roots,
        environ: Mapping[str, str],
        pycuda_folder: str,
        system_folders: Sequence[str] = (),
    ) -> None:
        self._roots, self._pycuda_folder = roots, pycuda_folder
        self._text = text = stderr.rpartition(_END)[0]
        self._named = _named_folders(arguments, environ) - {readable(encode(each)) for each in system_folders}
        # The report was decoded for display, so a folder whose name is not UTF-8 is recognised by its displayed form.
        self._root_of = {readable(encode(path)): name for name, path in reversed(list(roots.items()))}
        listing = text.rpartition('#include "..." search starts here:\n')[2]
        quoted, _, angled = listing.partition("#include <...> search starts here:\n")
        #: The folders that only `#include "..."` searches, and those that both forms of include search.
        self.quoted = [self._classify(line[1:]) for line in quoted.splitlines()]
        self.angled = [self._classify(line[1:]) for line in angled.splitlines()]
        #: The folders that would be searched if they existed.
        self.missing = list(map(self._classify, re.findall(r'(?m)^ignoring nonexistent directory "(.*)"$', text)))
        self._duplicates = re.findall(r'(?m)^ignoring duplicate directory "(.*)"$', text)
        self._toolkit_prefixes: set[str] = set()
        prefixes = {roots["source"] + "/": False} if "source" in roots else {}
        for folder in (*self.quoted, *self.angled):
            path = folder.rooted.locate(roots)
            spellings = (path + "/", os.path.realpath(path) + "/")
            prefixes.update(dict.fromkeys(spellings, folder.system))
            if folder.system and self._is_toolkit_folder(path):
                self._toolkit_prefixes.update(spellings)
        #: Each folder with whether it is a system folder, the longest first.
        self._prefixes = sorted(prefixes.items(), key=lambda item: -len(item[0]))

    def _is_toolkit_folder(self, path: str) -> bool:
        folders = (path, os.path.dirname(path)) if path.endswith("/cccl") else (path,)
        has_runtime = any(os.path.isfile(os.path.join(folder, "crt", "host_config.h")) for folder in folders)
        return has_runtime or path == self._pycuda_folder or bool(_WHEEL_FOLDER.search(path))

    def _classify(self, path: str) -> Location:
        path = path.rstrip("/") or "/"
        is_named = path in self._root_of or path in self._named or not os.path.isabs(path)
        if not is_named or self._is_toolkit_folder(path):
            return Location.of_system(path)
        return Location(RootedPath(self._root_of[path], "") if path in self._root_of else RootedPath(None, path), False)

    def _unsearched_folders(self) -> list[Location]:
        """The folders that exist but are not searched under their own names: the request's, and then any others."""
        searched = {folder.rooted for folder in (*self.quoted, *self.angled)}
        folders = []
        for root, path in self._roots.items():
            if root != "source" and RootedPath(root, "") not in searched and os.path.isdir(path):
                folder = self._classify(path)
                folders.append(folder if folder.system else Location(RootedPath(root, ""), False))
        return folders + [folder for folder in map(self._classify, self._duplicates) if folder.rooted not in searched]

    def skipped_folders(self) -> list[Location]:
        """The user's folders that the compiler dropped as duplicates of others."""
        return [folder for folder in self._unsearched_folders() if not folder.system]

    def has_toolkit_as_root(self) -> bool:
        """Whether the request names a toolkit folder. Its headers are recorded by absolute path, not by that root."""
        folders = (*self.quoted, *self.angled, *self.missing, *self._unsearched_folders())
        return any(folder.system and folder.rooted.path in self._root_of for folder in folders)

    def in_toolkit(self, path: str) -> bool:
        """Whether a system header is the CUDA toolkit's or PyCUDA's, and not the host compiler's or a third party's."""
        if "/usr/include/" in self._toolkit_prefixes and path.startswith("/usr/include/"):
            return bool(_TOOLKIT_NAMES.match(path, len("/usr/include/")))
        return path.startswith(tuple(self._toolkit_prefixes))

    @property
    def is_gcc(self) -> bool:
        return "\ngcc version " in self._text and "clang version" not in self._text

    def is_standard_header(self, path: str) -> bool:
        """Whether a system header is the toolkit's, gcc's or the C library's, and not PyCUDA's or a third party's."""
        if path.startswith(self._pycuda_folder + "/"):
            return False
        folder = next((prefix for prefix, _ in self._prefixes if path.startswith(prefix)), "")
        return self.in_toolkit(path) or bool(_GCC_FOLDER.search(folder) or _LIBC_NAMES.fullmatch(path, len(folder)))

    def folders(self, temporary: str) -> Folders:
        """The include folders outside the build's `temporary` one."""
        return tuple(item for item in self._prefixes if not item[0].startswith(temporary))

    def target_flags(self) -> list[str]:
        """The flags that choose the CPU, as the compiler's driver spelled them out. That resolves `-march=native`."""
        lines = re.findall(r'(?m)^ "?/.*?"? -(?:E|cc1) .*', self._text)
        return re.findall(r'(?<= )"?(-m[\w=.+-]+|-target-(?:cpu|feature)"? "?[\w.+-]+)', " ".join(lines))

    def tools(self) -> list[str]:
        """The real compiler behind any wrapper script, and its preprocessor."""
        paths = re.findall(r'(?m)^COLLECT_GCC=(/.*)$|^ "?(/.*?)"? -(?:E|cc1) ', self._text)
        return [path for pair in paths for path in pair if path and os.path.isfile(path)]
