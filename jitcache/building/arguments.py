"""Validating the single arguments of a build. Each is brought to one spelling, or refused with a clear error.

The parameter `what` is how an error message refers to the argument.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jitcache.core import config
from jitcache.core.config import Settings
from jitcache.errors import ArgumentError, UsageError
from jitcache.toolchain.cxx import text

StrPath: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = str | bytes | os.PathLike[str]
Sources: TypeAlias = Source | Sequence[Source]
Arch: TypeAlias = str | int | float | Sequence[str | int | tuple[int, int]] | None
Options: TypeAlias = str | Iterable[StrPath] | None
Folders: TypeAlias = StrPath | Iterable[StrPath] | None
CacheDir: TypeAlias = StrPath | bool | None

MAX_ITEMS = 10_000
MAX_BINARY = 2 << 30
_MAX_OPTION_BYTES = 100_000


def read_source(source: object) -> tuple[str, str | None]:
    """The code, and the absolute path of its file if it has one."""
    if isinstance(source, str):
        if (
            source.endswith((".cu", ".cuh", ".cpp"))
            and not any(char in source for char in "\n;{#")
            and "//" not in source
        ):
            raise UsageError(
                f"the source {source!r} looks like a file name. A str is code; pass pathlib.Path({source!r})."
            )
        return text.clean(source), None
    if isinstance(source, bytes | bytearray | memoryview):
        return text.clean(bytes(source)), None
    if not isinstance(source, os.PathLike):
        raise ArgumentError(f"the source must be a str of code, bytes or a pathlib.Path, not {type(source).__name__}")
    path = os.fsdecode(source)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            text.check_size(size, path)
            data = file.read(size + 1)
            if len(data) > size:  # A pipe has no size.
                data += file.read(text.MAX_SOURCE_BYTES)
        # Not abspath: it would resolve `link/..` differently from the system.
        absolute = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    except OSError as problem:
        raise UsageError(f"the source file {path} cannot be read: {problem.strerror}") from None
    return text.clean(data, path), absolute


def read_sources(sources: object, is_library: bool) -> list[tuple[str, str | None]]:
    """What `read_source` gives for one source, or for each of a library's."""
    if not isinstance(sources, list | tuple):
        return [read_source(sources)]
    if not is_library:
        raise ArgumentError('only a library has a list of sources. Pass one source, or use target="library".')
    if not sources:
        raise UsageError("a library needs at least one source")
    return list(dict.fromkeys(map(read_source, _limited(list(sources), "the list of sources"))))


def library_flags(libraries: object, is_library: bool, folders: Sequence[str]) -> tuple[str, ...]:
    """The linker's flags for some libraries, each of which is a name such as `cublas`, or a file.

    The linker searches `folders` before a file's own, which is given as a folder so that the project can move.
    """
    if not is_library:
        raise UsageError('libraries= is for host code. Use jitcache.HostModule, or target="library".')
    flags: list[str] = []
    for name in words(libraries, "libraries"):
        folder, file = os.path.split(name)
        if re.search(r"\.(?:a|so[.\d]*)$", file):
            if folder:
                _refuse_if_hidden(name, folders)
                folders = [*folders, folder]
                flags += ["-L", os.path.abspath(folder)]
            flags.append(f"-l:{file}")
        elif re.fullmatch(r"\w[\w.+-]*", name):
            flags += ["--library", name]
        else:
            raise UsageError(
                f"{name!r} in libraries is neither a name such as 'cublas' nor the path of a .so or .a file"
            )
    return tuple(flags)


def _refuse_if_hidden(library: str, folders: Iterable[str]) -> None:
    others = (os.path.join(folder, os.path.basename(library)) for folder in folders)
    first = next(filter(os.path.isfile, others), library)
    if os.path.realpath(first) != os.path.realpath(library):
        raise UsageError(
            f"the linker would take {first} in place of {library}, since its folder comes first. Rename one."
        )


def word(value: object, what: str) -> str:
    """Text or a path that is valid on a command line."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise ArgumentError(f"{what} must be text or a path, not {type(value).__name__} ({value!r})")
    decoded = os.fsdecode(value)
    if "\0" in decoded or "\n" in decoded:
        raise UsageError(f"{what} must not hold a NUL or a line break: {decoded[:80]!r}")
    if len(decoded) > _MAX_OPTION_BYTES:
        raise UsageError(f"{what} is over the limit of {_MAX_OPTION_BYTES} characters. Put long text in headers=.")
    return decoded


def _limited(items: list[Any], what: str) -> list[Any]:
    if len(items) > MAX_ITEMS:
        raise UsageError(f"{what} has {len(items)} items, over the limit of {MAX_ITEMS}")
    return items


def words(value: object, what: str) -> tuple[str, ...]:
    """A list of `word`s, which may also be given as a single one. Empty ones are dropped."""
    if isinstance(value, str | bytes | os.PathLike):
        value = [value]
    if not isinstance(value, Iterable) or isinstance(value, Mapping):
        raise ArgumentError(f"{what} must be a list, not {type(value).__name__}")
    items = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
    return tuple(filter(None, (word(item, f"each of {what}") for item in _limited(items, what))))


def option_words(options: object) -> tuple[str, ...]:
    """Flags from a list or from one string, split as a command line would be."""
    if isinstance(options, str):
        try:
            options = config.split_flags(options)
        except ValueError as problem:
            raise UsageError(f"options={options!r} cannot be split into flags: {problem}") from None
    found: list[str] = []
    for item in words(options, "options"):
        # People write ["-arch sm_90"] or ["-I inc"], which nvcc would take as one flag.
        pair = re.fullmatch(r"(--?[A-Za-z][\w-]*) +(\S.*)", item) if " " in item else None
        spaced = pair and (pair[1] in ("-I", "-D", "-U") or not pair[1].startswith(("-I", "-D", "-U")))
        follows_flag = found and found[-1].startswith("-X") and "=" not in found[-1]
        found += pair.groups() if pair and spaced and not follows_flag else [item]
    return tuple(found)


def default_options(settings: Settings) -> tuple[str, ...]:
    """The flags for `options=None`: `compiler.DEFAULT_NVCC_FLAGS` if the program changed it, else the setting."""
    flags = config.program_flags
    is_unchanged = flags is None or tuple(flags) == config.initial_program_flags
    return settings.default_nvcc_flags if is_unchanged else option_words(flags)


def _pairs(value: object, what: str, example: str) -> list[Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{what} must be a dict such as {example}, not {type(value).__name__}")
    return _limited(list(value.items()), what)


def defines(macros: object) -> tuple[tuple[str, str], ...]:
    """Each macro's name and C++ text, sorted by name."""
    found = []
    for name, value in _pairs(macros, "defines", "{'N': 256}"):
        if not isinstance(name, str) or not (name.isidentifier() or re.fullmatch(r"[A-Za-z_]\w*\([\w\s,.]*\)", name)):
            raise UsageError(f"{name!r} in defines is not a macro's name. Write defines={{'N': 256}}.")
        if value is None or isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):
            value = int(value is None or bool(value))
        elif isinstance(value, os.PathLike | bytes):
            value = os.fsdecode(value)
        elif isinstance(value, type | list | tuple | dict | set):
            raise ArgumentError(f"defines[{name!r}] must be C++ text or a number, not {value!r}")
        spelled = str(value)
        if "\n" in spelled:
            if "//" in spelled:
                raise UsageError(f"defines[{name!r}] has several lines and a // comment, which would swallow the rest")
            spelled = re.sub(r"\\?\r?\n", " ", spelled)
        found.append((name, word(spelled, f"defines[{name!r}]")))
    return tuple(sorted(found))


def headers(texts: object) -> tuple[tuple[str, str], ...]:
    """Each in-memory header's name and text, sorted by name."""
    found = []
    for key, content in _pairs(texts, "headers", "{'name.h': text}"):
        name = word(key, "a header's name")
        if {"", ".", ".."} & set(name.split("/")):
            raise UsageError(
                f"the header name {name!r} must be a relative path without '.' or '..', such as 'lib/name.h'"
            )
        if not isinstance(content, str | bytes):
            raise ArgumentError(f"headers[{name!r}] must be the header's text, not {type(content).__name__}")
        found.append((name, text.clean(content, f"the header {name}")))
    text.check_size(sum(len(content) for _, content in found), "the text of the headers")
    return tuple(sorted(found))


def choice(value: object, what: str, allowed: tuple[str, ...]) -> str:
    if isinstance(value, str) and (name := value.strip().lower()) in allowed:
        return name
    raise UsageError(f"{what}={value!r} is not one of {', '.join(allowed)}")


def check_timeout(timeout: object) -> None:
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0):
        raise UsageError(f"timeout must be a number of seconds above zero, or None, not {timeout!r}")


def read_binary(binary: object) -> bytes:
    """The bytes of a binary that is given as bytes, as a path, or as PTX text."""
    if isinstance(binary, bytes | bytearray | memoryview):
        return bytes(binary)
    if isinstance(binary, str) and "\n" in binary:
        return text.encode(binary)
    if not isinstance(binary, str | os.PathLike):
        raise ArgumentError(f"a binary must be an Artifact, bytes or a path, not {type(binary).__name__}")
    try:
        with open(binary, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # A pipe has none.
            data = file.read(size or MAX_BINARY + 1) if size <= MAX_BINARY else b""
    except OSError as problem:
        raise UsageError(f"{os.fsdecode(binary)[:200]} cannot be read: {problem.strerror}") from None
    if max(size, len(data)) > MAX_BINARY:
        raise UsageError(f"{os.fsdecode(binary)} is refused: a binary is limited to 2 GiB. Is it the right file?")
    return data
