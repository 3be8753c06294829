"""The texts that NVRTC gets in memory, which it prefers to any file of the same name.

These are the stand-ins for host headers, a forwarding header for each toolkit header that the user names, copies of
the user's headers where NVRTC cannot take them as they are, and a prelude.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from jitcache.toolchain import defines
from jitcache.toolchain.cxx import directives, linkage
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import edited, line_directive
from jitcache.toolchain.nvrtc import host_headers
from jitcache.toolchain.nvrtc.scan import Scan, UserFile

#: What nvcc has without an include, and the late defines. It follows the toolkit headers that the source opens with.
PRELUDE = "jitcache_prelude.h"
#: Defines again what a forwarding header has hidden.
_RESTORE = "jitcache_defines.h"
_HIDEABLE = "JITCACHE_DEFINES_ARE_VISIBLE"
_UNDEFINED = re.compile(r'error: (?:identifier "(\w+)" is undefined|namespace "std" has no member "(\w+)")')


def _guard(name: str) -> str:
    return "JITCACHE_INCLUDED_" + name.encode("utf-8", "surrogateescape").hex()


class InMemoryHeaders:
    """The headers for one build. What cannot be known without preprocessing is corrected by `learn_from`."""

    def __init__(self, scan: Scan, late: defines.Defines, flags: Iterable[str], relocatable: bool) -> None:
        self._scan, self._late, self._relocatable = scan, late, relocatable
        sources = [file.source for file in scan.files]
        redefined = {name for source in sources for name in directives.redefined_names(source)} if late else set()
        self._hidden = [(name, value) for name, value in late if defines.bare_name(name) not in redefined]
        #: The names of `host_headers.IMPLICIT` that the prelude has, and whether those are still only a guess.
        self._implicit = host_headers.guess_implicit(sources, late, flags)
        self._is_guess = True
        self._tested = {name for source in sources if self._implicit for name in directives.tested_names(source)}
        #: Headers that are included inside a function or a class.
        self._nested: set[str] = set()
        self._stand_ins = {
            name: text
            for name, text in scan.supplied.items()
            if not any(spot and not spot.system for spot in scan.meanings.get(name, ()))
        }
        self._forwarded = {name: path for name, path in scan.toolkit_paths().items() if name not in self._stand_ins}

    def learn_from(self, log: str) -> bool:
        """Change what a failed compile shows to be wrong, and say whether it is worth trying again."""
        culprits = set(re.findall(r"(?m)^(.+?)\(\d+\): error", log))
        if nested := culprits.intersection([*self._stand_ins, *self._forwarded]) - self._nested:
            self._nested |= nested
            return True
        undefined = {name or f"std::{member}" for name, member in _UNDEFINED.findall(log)}
        if missing := undefined.intersection(host_headers.IMPLICIT) - self._implicit:
            self._implicit |= missing
            return True
        # The source may declare one of them itself, as in `enum { M_E }`. No error would bring back one that #if needs.
        if self._is_guess and self._implicit - self._tested:
            self._is_guess, self._implicit = False, self._implicit & self._tested
            return True
        return False

    def lasting(self) -> dict[str, str]:
        """The stand-ins and the forwarding headers, which are all that a precompiled header can hold."""
        headers = {name: host_headers.guarded(name, text, _guard(name)) for name, text in self._stand_ins.items()}
        return headers | {name: self._forwarding(name, path) for name, path in self._forwarded.items()}

    def _forwarding(self, name: str, path: str) -> str:
        """Include a toolkit header outside the `extern "C"` wrapper, and without the late defines."""
        text = plain = f'#include "{path}"\n'
        if name not in self._nested:  # A second include does nothing, and may stand where a linkage block may not.
            text = f'#ifdef {_guard(name)}\n{plain}#else\n#define {_guard(name)}\nextern "C++" {{\n{plain}}}\n#endif\n'
        if name == host_headers.LIBCUDACXX_STDINT:
            text = host_headers.around_libcudacxx_stdint(text)
        if not self._hidden:
            return text
        hide = "".join(f"#undef {macro}\n" for macro in (_HIDEABLE, *(defines.bare_name(n) for n, _ in self._hidden)))
        return f"#ifdef {_HIDEABLE}\n{hide}{text}#include <{_RESTORE}>\n#else\n{text}#endif\n"

    def texts(self, chosen: Linkage) -> tuple[str, dict[str, str]]:
        """The source as it is compiled with this linkage, and all the in-memory headers by name."""
        # A stand-in that declares things in `std` cannot first be included inside a function.
        prelude = "".join(f"#include <{name}>\n" for name in sorted(self._nested.intersection(self._stand_ins)))
        prelude += "".join(host_headers.IMPLICIT[name] for name in sorted(self._implicit))
        prelude += f"#define {_HIDEABLE}\n" + line_directive("defines") + defines.definitions(self._late)
        restore = "".join(f"#undef {defines.bare_name(name)}\n" for name, _ in self._hidden)
        restore += f"#define {_HIDEABLE}\n" + defines.definitions(self._hidden)
        source, copies = self._user_texts(chosen)
        return source, {**self.lasting(), **copies, PRELUDE: prelude, _RESTORE: restore}

    def _user_texts(self, chosen: Linkage) -> tuple[str, dict[str, str]]:
        main, *headers = files = self._scan.files
        edits = {file.path: linkage.insertions(file.source, chosen, self._relocatable) for file in files}
        copied = {file.path for file in headers if edits[file.path] or file.needs_cleaning}
        targets = self._scan.user_paths()
        ambiguous = {name for name, paths in targets.items() if len(paths) > 1 and copied.intersection(paths)}
        # A name that means several files cannot stand for a copy, so its includes are given the copy's own name.
        while redirects := [
            (file, include, path)
            for file in files
            for include, path in file.includes
            if include.name in ambiguous
            and path in copied
            and self._redirect(file.source, include, path) not in edits[file.path]
        ]:
            for file, include, path in redirects:
                edits[file.path].append(self._redirect(file.source, include, path))
                copied.add(file.path)
            ambiguous = {name for name, paths in targets.items() if len(paths) > 1 and copied.intersection(paths)}
        copies = {file.path: self._copy(file, edits[file.path]) for file in headers if file.path in copied}
        for name, (only, *others) in targets.items():
            if only in copies and not others and name != only:
                copies[name] = f'#include "{only}"\n'
        return edited(main.source.text, edits[main.path]), copies

    @staticmethod
    def _redirect(source: Source, include: directives.Include, path: str | None) -> tuple[int, int, str]:
        start, end = source.offset(include.start), source.offset(include.end - 1) + 1
        return start, end, f'"{path}"' + "\\\n" * source.text.count("\n", start, end)

    @staticmethod
    def _copy(file: UserFile, edits: list[tuple[int, int, str]]) -> str:
        return line_directive(file.shown) + edited(file.source.text, edits) + "\n"
