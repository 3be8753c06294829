"""The names that torch's real headers declare. They tell a misspelt name from one that the stand-ins lack."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from jitcache.core import codec, scratch
from jitcache.frameworks.extensions import installation, stand_ins
from jitcache.frameworks.extensions.extension import headers_flag
from jitcache.toolchain import options
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.brackets import closing
from jitcache.toolchain.nvcc.command import Command, write_response_file
from jitcache.toolchain.nvcc.runner import Runner

#: The version of the record, which is kept beside the indexes of headers.
VERSION = 1
_DEFINITION = re.compile(r"#define (\w+)(\(?) ?(.*)")
_MARK = re.compile(r"[{}(;]")
_SCOPE = re.compile(r"\b(?:namespace (?:\w+ ?:: ?)*(\w+)|class (?:__attribute__ )?(Tensor|TensorBase)\b)")
#: What these hold is in the enclosing scope too.
_TRANSPARENT = re.compile(r'\binline namespace\b|\bextern ""|\benum\b(?! class)|\bnamespace$')


class RealNames(NamedTuple):
    """Each list has more words than are declared, and never fewer."""

    #: The words outside all bodies and parentheses, by the last name of their namespace, or of one of the two classes
    #: of a tensor. The macros count as the global namespace's, which is "".
    scopes: Mapping[str, Sequence[str]]
    words: Sequence[str]
    #: The macros but those that stand for themselves. One that has parameters ends with a parenthesis.
    macros: Sequence[str]

    def has(self, name: str, scopes: Sequence[str] | None = None) -> bool:
        """Whether one of these scopes may have the name. None stands for any namespace."""
        return any(name in self.scopes.get(each, ()) for each in (self.scopes if scopes is None else scopes))


def _scan(text: str) -> RealNames:
    pieces = lexer.split_verbatim(text)
    definitions = [match for piece in pieces[1::2] if (match := _DEFINITION.match(piece))]
    macros = sorted({each[1] + each[2] for each in definitions if each[1] != each[3]})
    pieces[1::2] = [" " if piece[0] == "#" else '""' for piece in pieces[1::2]]
    code, at, head, stack = "".join(pieces), 0, "", [""]
    heads: dict[str, list[str]] = {"": [each[1] for each in definitions]}
    while mark := _MARK.search(code, at):
        head, at = head + code[at : mark.start()], mark.end()
        if mark[0] == "(":
            inside, at = code[at : at + 80], closing(code, mark.start()) + 1
            head += inside.partition(")")[0] + " " if inside.startswith("*") else " "  # As in `void (*name)()`.
            continue
        heads.setdefault(stack[-1], []).append(head)
        head, before = "", " ".join(head.split())
        if mark[0] == "}":
            stack = stack[:-1] or stack
        elif mark[0] == "{" and _TRANSPARENT.search(before):
            stack.append(stack[-1])
        elif mark[0] == "{" and (scope := _SCOPE.search(before)):
            stack.append(scope[1] or scope[2])
        elif mark[0] == "{":
            at = closing(code, mark.start()) + 1
    scopes = {name: sorted(lexer.identifiers(" ".join(texts))) for name, texts in heads.items()}
    return RealNames(scopes, sorted(lexer.identifiers(code)), macros)


def real_names(command: Command, with_cuda_headers: bool) -> RealNames | None:
    """The names for a command's language, from the cache or from a run of the preprocessor. None if that fails."""
    context, store, language = (
        command.context,
        command.context.header_store,
        "c++" if command.request.is_plain_cxx else "cu",
    )
    fields = [f"torch's names {VERSION} {headers_flag(False)} {language} {with_cuda_headers}".encode()]
    if store and (found := codec.load_or_none(RealNames, store.fetch_index(fields))):
        return found
    text = "".join(f"#include <{name}>\n" for name in stand_ins.REPLACED if with_cuda_headers or "cuda/" not in name)
    path = scratch.write(f"{context.folder}/real.cu", text.encode())
    folders = [word for pair in pairwise(command.flags.host) if pair[0] in ("-isystem", "-idirafter") for word in pair]
    response = write_response_file(context.folder, "real.rsp", ["-dD", "-P", *folders])
    flags = ["-x", language, installation.standard(), *options.host_compiler_choice(command.flags.common)]
    if Runner(command, "nvcc").run(["-E", *flags, "-Xcompiler", f"@{response}", path, "-o", path + ".ii"]).status:
        return None
    names = _scan(scratch.read(path + ".ii").decode("latin-1"))
    if store:
        store.store_index(fields, codec.dump(names._asdict()))
    return names
