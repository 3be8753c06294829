"""The files that an nvcc build depends on, found by repeating each search that the host preprocessor made."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterable, Mapping

from jitcache.core import log, scratch
from jitcache.core.dependencies import ASK_SCRIPTS, Dependencies, RootedPath
from jitcache.core.fork import new_lock
from jitcache.core.lru import LruCache
from jitcache.toolchain import ask_wrappers, pycuda_headers
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.text import encode, readable
from jitcache.toolchain.nvcc.command import LEVEL_GUARD, Command
from jitcache.toolchain.nvcc.line_markers import TEMPORARY, Enter, Include
from jitcache.toolchain.nvcc.preprocessed import Preprocessed
from jitcache.toolchain.nvcc.unit import Unit
from jitcache.toolchain.search import (
    SOURCE_FOLDER,
    WORKING_DIRECTORY,
    Location,
    Search,
    UnknownDependencies,
    in_named_folders,
    may_embed,
)

#: What `__TIME__` and `__DATE__` expand to.
_CLOCK = re.compile(rb"\d\d:\d\d:\d\d|[A-Z][a-z][a-z] [ \d]\d \d{4}")
#: Used as the folder of a source that came as text. No header is found in it.
_NO_FOLDER = Location(RootedPath(None, TEMPORARY), False)

# What this process has learnt about the system headers: which exist, and which pairs of paths are one file. It is used
# only to make manifests, which are checked against the files, so a stale answer costs one manifest and nothing more.
_system_checks: LruCache[Location, bool] = LruCache(100_000)
_system_aliases: LruCache[tuple[str, str], bool] = LruCache(10_000)
_recent_searches: LruCache[Hashable, dict[Location, bool]] = LruCache(4)
# Threads search one at a time, so that each finds in those caches what the one before it learnt.
_searching = new_lock()


def find_dependencies(unit: Unit) -> Dependencies | None:
    """The headers, tools and other files that the build read, or None if they cannot be known for sure."""
    command = unit.command
    request = command.request
    tools = unit.dry_run.dependencies(unit.host.tools())
    try:
        flag_files = b" ".join(scratch.read(file.path) for file in tools.files)
        if b"@" in flag_files:
            raise UnknownDependencies("a response file may name another")
        flags = " ".join(word for line in unit.dry_run.preprocessing for word in line) + readable(flag_files)
        headers = _header_dependencies(unit, flags)
    except (UnknownDependencies, OSError) as reason:
        log.info("every build of %s must preprocess: %s", request.filename, reason)
        _system_checks.clear()
        _system_aliases.clear()
        _recent_searches.clear()
        return None
    # A copy of the source's text is named by `#line`, so a use of its path through `__FILE__` would go unnoticed.
    is_copied = request.path is not None and not command.includes_source
    absolute_includes = command.flags.absolute_includes
    named_files = (RootedPath(None, path) for path in (*command.options_files, *absolute_includes))
    is_scripted = unit.dry_run.has_script_with_logic(tools.tools)
    asked = [(ASK_SCRIPTS, ask_wrappers.answer(request, command.context.environ, afresh=True))] if is_scripted else []
    return headers._replace(
        files=(*headers.files, *tools.files, *named_files),
        tools=(*tools.tools, *in_named_folders(headers.system_files, command.context.roots)),
        copies=command.names.copies,
        tool_searches=(
            ("nvcc", command.nvcc),
            *tools.tool_searches,
            *asked,
            *pycuda_headers.tool_searches(headers, command.pycuda_folder),
        ),
        variables=tools.variables,
        pinned=headers.pinned or unit.uses_positions or bool(absolute_includes) or is_copied,
    )


def _header_dependencies(unit: Unit, flags: str) -> Dependencies:
    """The headers that were read or looked for. `flags` is the text of the host preprocessor's arguments."""
    host, request, context = unit.host, unit.command.request, unit.command.context
    if not host.angled:
        raise UnknownDependencies("the host compiler did not list its include folders")
    if "has_include" in flags.lower():
        raise UnknownDependencies("a compiler flag uses __has_include")
    defines = "".join(f"#define {name} {value}\n" for name, value in request.defines)
    found = _searched_headers(unit, defines + _macros_in(flags))
    in_memory = [request.source, defines, f"#define FLAGS {flags}", *(text for _, text in request.headers)]
    user_texts = [*map(encode, in_memory), *(scratch.read(file.locate(context.roots)) for file in found.files)]
    if any(map(may_embed, user_texts)):
        raise UnknownDependencies("the source uses #embed")
    for each in unit.passes:
        _check_clock(each.text, user_texts, unit.command.environ)
    missing = [Location(folder.rooted.child("."), folder.system) for folder in host.missing]
    return found._replace(
        absent=(*found.absent, *(folder.rooted for folder in missing if not folder.system)),
        system_absent=(*found.system_absent, *(folder.rooted for folder in missing if folder.system)),
        pinned=host.has_toolkit_as_root() or any(each.text.uses_file_macro for each in unit.passes),
    )


def _macros_in(flags: str) -> str:
    """The words of each `-D` among the flags, as directives."""
    return "".join(f"#define {' '.join(lexer.words(macro))}\n" for macro in flags.split(" -D")[1:])


def _searched_headers(unit: Unit, defines: str) -> Dependencies:
    """The results of the preprocessor's searches. `defines` is the request's defines, as directives."""
    command = unit.command
    request = command.request
    if unit.prelude:  # No include follows the prelude, so its searches are all that there were.
        source = (RootedPath("source", os.path.basename(request.filename)),) if command.includes_source else ()
        return unit.prelude.headers._replace(files=(*source, *unit.prelude.headers.files))
    with _searching:
        search = _repeat_searches(unit)
        search.follow_system_has_includes()
    search.follow_user_has_includes([request.source, defines], [SOURCE_FOLDER] if request.path else [])
    return search.dependencies(command.context.folder)


def _repeat_searches(unit: Unit) -> Search:
    """A search that has checked every path that the preprocessor did."""
    host, command, forced = unit.host, unit.command, unit.dry_run.forced_includes()
    roots = command.context.roots
    search = Search(host.quoted, host.angled, roots, _system_checks, host.skipped_folders())
    lists = (host.quoted, host.angled, search.skipped_folders, forced, roots.items())
    key = (command.request.path, *(tuple(items) for items in lists), *(each.text.events for each in unit.passes))
    # The same searches have the same results, as long as the user's folders hold the same names.
    earlier = _recent_searches.get(key)
    if earlier is not None and all(search.exists(at) == found for at, found in earlier.items() if not at.system):
        search.checked = dict(earlier)
        return search
    preincluded = [*(search.find(name, WORKING_DIRECTORY) for name in forced), search.find("stdc-predef.h", None)]
    for each in unit.passes:
        _replay(each.text, search, list(filter(None, preincluded)), command)
    own = (TEMPORARY, os.path.join(command.context.folder, LEVEL_GUARD))
    search.checked = {at: found for at, found in search.checked.items() if not at.rooted.path.startswith(own)}
    _recent_searches.put(key, dict(search.checked))
    return search


def _replay(text: Preprocessed, search: Search, preincluded: list[Location], command: Command) -> None:
    """Repeat the search for each include, and check that it finds the file that the compiler read."""
    folders = [_NO_FOLDER]  # The folder of each open file.
    candidates: list[Location] = []
    for event in text.events:
        if isinstance(event, Include):
            include = event._replace(name=_on_disk(event.name, command))
            candidates = _candidates(include, folders[-1], search, command.request.path)
        elif not isinstance(event, Enter):
            folders.pop()
        elif event.path.startswith("<"):  # Clang enters "<built-in>" as if it were a file.
            folders.append(folders[-1])
        else:
            path = _on_disk(event.path, command)
            match = next((at for at in (*candidates, *preincluded) if _is_same_file(at, path, search)), None)
            if match is None:
                raise UnknownDependencies(f"the search for {event.path} now ends elsewhere")
            folder, compilers_folder = match.parent(), RootedPath(None, path).parent().path or "."
            if not _is_same_file(folder, compilers_folder, search):  # gcc resolves a system header's symlinks.
                if not folder.system:
                    raise UnknownDependencies(f"{event.path} is reached through a symlink")
                folder = Location.of_system(compilers_folder)
            folders.append(folder)
            candidates = []


def _on_disk(path: str, command: Command) -> str:
    """A path from the preprocessed text, in which `TEMPORARY` stands for the build's folder."""
    return command.context.folder + path.removeprefix(TEMPORARY) if path.startswith(TEMPORARY + "/") else path


def _candidates(include: Include, includer_folder: Location, search: Search, source_path: str | None) -> list[Location]:
    """The files that an include can have found. There are several only for `#include_next`."""
    if include.is_next:
        return search.find_all(include.name, [includer_folder])
    if include.name == source_path:
        found = search.check(SOURCE_FOLDER, os.path.basename(include.name))
    else:
        found = search.find(include.name, includer_folder if include.quoted else None)
    return [found] if found else []


def _is_same_file(location: Location, path: str, search: Search) -> bool:
    pair = (search.path(location), path)
    if pair[0] == path or _system_aliases.get(pair):
        return True
    same = os.path.samefile(*pair)
    if same and location.system:
        _system_aliases.put(pair, True)
    return same


def _check_clock(text: Preprocessed, user_texts: Iterable[bytes], environ: Mapping[str, str]) -> None:
    """Raise `UnknownDependencies` if the preprocessed code holds a time or date that may have come from the clock."""
    if clock_texts := set(_CLOCK.findall(text.all_user_text())):
        written = b"\n".join(user_texts)
        if "SOURCE_DATE_EPOCH" in environ and b"__TIMESTAMP__" not in written:
            return
        if re.search(rb"__(?:TIME|DATE|TIMESTAMP)__", written) or any(each not in written for each in clock_texts):
            raise UnknownDependencies("the source uses __TIME__, __DATE__ or __TIMESTAMP__")
