"""An entry: a binary with its signatures, as the cache, saved files and pickles store it.

    entry  = length header image
    length = the size of the header, as 4 bytes, little-endian
    header = `_Header`, as a JSON object

What version 0.2 and later added is under the header's `details`, which has a version of its own. A release ignores
details that it does not know, so all releases can share a cache.
"""

import binascii
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from jitcache.core import codec
from jitcache.core.binary import Binary
from jitcache.core.codec import MalformedRecord
from jitcache.core.cxx.parameter import MAX_FIELDS, MAX_NESTING, Field, Param, Struct
from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.cxx.types import Kind
from jitcache.core.kernel import ENTRY_REVISION, Default, Kernel, Kernels, Library, Variable, Writes

_WITH_ACCESSES = 6

#: A `Param` without its layout.
_ParamRow = tuple[str | None, str, int, Kind, str | None, bool]
#: A `Kernel` up to its `spill_bytes`.
_KernelRow = tuple[str, str, list[_ParamRow], int | None, int | None, int | None]
#: A `_ParamRow`, the position of its layout among the earlier structs, its offset and its shape.
_FieldRow = tuple[str | None, str, int, Kind, str | None, bool, int | None, int, tuple[int, ...]]


class _StructRow(NamedTuple):
    size: int | None
    fields: list[_FieldRow] | None
    alignment: Annotated[int, lambda values: min(values) > 0] | None = None
    kind: Literal["struct", "signed", "unsigned"] = "struct"


class _KernelDetails(NamedTuple):
    local_bytes: int | None
    #: For each parameter, the position of its layout among the structs.
    layouts: list[int | None]
    writes: Writes | None = None
    #: The position, the text and the hexadecimal bytes of each default argument.
    defaults: tuple[tuple[int, str, str | None], ...] = ()
    variables: tuple[str, ...] = ()
    result: _FieldRow | None = None


class _Details(NamedTuple):
    version: int
    structs: list[_StructRow]
    #: In the order of the header's kernels.
    kernels: list[_KernelDetails]
    templates: tuple[KernelTemplate, ...]
    #: Up to version 4, the element type of each variable of numbers.
    variables: Mapping[str, str] = {}
    #: From version 5, each `Variable`.
    declared: Mapping[str, tuple[_FieldRow | None, int | None, bool, str | None, bool]] = {}
    library: Library | None = None
    #: Each kernel's access tables in Base64. Details of version 5 that have these are of revision 6, whose number is
    #: not stored, so that earlier releases go on using the entry.
    accesses: list[tuple[str, ...]] | None = None


class _Header(NamedTuple):
    target: str
    arch: str
    compiler: str
    kernels: list[_KernelRow]
    names: dict[str, str]
    state: tuple[str, ...]
    log: str
    #: The description of the request.
    about: dict[str, Any]
    details: dict[str, Any] | None = None


def encode(binary: Binary, description: Mapping[str, Any]) -> bytes:
    """The content of an entry. `description` is what `jitcache show` says of the request."""
    header = {
        "target": binary.target,
        "arch": binary.arch,
        "compiler": binary.compiler,
        "kernels": [[k.name, k.symbol, [param[:-1] for param in k.params], *k[3:6]] for k in binary.kernels.values()],
        "names": dict(binary.names),
        "state": binary.state,
        "log": binary.log,
        "about": description,
        "details": _encode_details(binary.kernels),
    }
    if binary.kernels.revision != ENTRY_REVISION:
        from jitcache.compat import entries

        entries.restore_old_header(header, binary.kernels)
    return _join(header, binary.image)


def _encode_details(kernels: Kernels) -> dict[str, Any]:
    positions: dict[Struct, int] = {}
    structs: list[object] = []

    def row_of(field: Field) -> list[object]:
        return [*field.param[:-1], position_of(field.param.layout), field.offset, field.shape]

    def position_of(layout: Struct | None) -> int | None:
        if layout is not None and layout not in positions:
            rows = layout.fields and list(map(row_of, layout.fields))
            positions[layout] = len(structs)
            structs.append([layout.size, rows, layout.alignment, layout.kind])
        return None if layout is None else positions[layout]

    def defaults_of(kernel: Kernel) -> list[object]:
        given = ((at, each) for at, each in enumerate(kernel.defaults) if each)
        return [[at, text, None if data is None else data.hex()] for at, (text, data) in given]

    rows = [
        [k.local_bytes, [position_of(param.layout) for param in k.params], k.writes, defaults_of(k), k.variables]
        + ([k.result and row_of(Field(k.result, 0))] if kernels.library else [])
        for k in kernels.values()
    ]
    declared = {symbol: [each.field and row_of(each.field), *each[1:]] for symbol, each in kernels.variables.items()}
    details = {"version": kernels.revision, "structs": structs, "kernels": rows, "templates": kernels.templates}
    if kernels.revision == _WITH_ACCESSES:
        tables = [[binascii.b2a_base64(each, newline=False).decode() for each in k.accesses] for k in kernels.values()]
        details |= {"version": _WITH_ACCESSES - 1, "accesses": tables}
    optional = {"declared": declared, "library": kernels.library}
    return details | {name: value for name, value in optional.items() if value}


def _join(header: object, image: bytes) -> bytes:
    text = codec.dump(header)
    return b"".join((len(text).to_bytes(4, "little"), text, image))


def _split(content: bytes) -> tuple[dict[str, Any], bytes]:
    end = 4 + int.from_bytes(content[:4], "little")
    return codec.load(dict[str, Any], content[4:end]), content[end:]


def decode(content: bytes | None) -> Binary | None:
    """The binary in an entry, or None if the entry is missing or malformed."""
    if content is None:
        return None
    try:
        members, image = _split(content)
        header = codec.convert(_Header, members)
        kernels = _decode_kernels(header)
    except MalformedRecord:
        return None
    return Binary(image, header.target, header.arch, kernels, header.names, header.log, header.compiler, header.state)


def _decode_kernels(header: _Header) -> Kernels:
    version = codec.convert(int, header.details.get("version")) if header.details else 0
    if 0 < version <= ENTRY_REVISION:
        details = codec.convert(_Details, header.details)
    else:
        details = _Details(version, [], [_KernelDetails(None, [None] * len(row[2])) for row in header.kernels], ())
    tables = details.accesses or [()] * len(details.kernels)
    counts = [len(row[2]) for row in header.kernels]
    if counts != [len(each.layouts) for each in details.kernels] or len(tables) != len(counts):
        raise MalformedRecord("the details are those of other kernels")
    for template in details.templates:
        for site in template.sites:
            if site.parameter >= len(template.parameters) or min(site.parameter, site.argument, site.axis) < 0:
                raise MalformedRecord("a template's deduction site is not valid")
    structs, kernels = _decode_structs(details.structs), []
    for (name, symbol, rows, *resources), own, texts in zip(header.kernels, details.kernels, tables, strict=True):
        params = tuple(Param(*row, _struct_at(at, structs)) for row, at in zip(rows, own.layouts, strict=True))
        defaults = _decode_defaults(own.defaults, params) if own.defaults else ()
        result = _decode_field(own.result, structs).param if own.result else None
        later = (own.local_bytes, own.writes, defaults, own.variables, result, _decode_tables(texts))
        kernels.append(Kernel._make((name, symbol, params, *resources, *later)))
    variables = {
        symbol: Variable._make((row and _decode_field(row, structs), *rest))
        for symbol, (row, *rest) in details.declared.items()
    }
    if details.variables:
        from jitcache.compat import entries

        variables = entries.variables_of(details.variables)
    revision = _WITH_ACCESSES if version == _WITH_ACCESSES - 1 and details.accesses is not None else version
    return Kernels(kernels, header.names, details.templates, variables, revision, details.library)


def _decode_tables(texts: Iterable[str]) -> tuple[bytes, ...]:
    try:
        return tuple(map(binascii.a2b_base64, texts))
    except ValueError:
        raise MalformedRecord("an access table is not Base64") from None


def _decode_defaults(
    rows: Iterable[tuple[int, str, str | None]], params: Sequence[Param]
) -> tuple[Default | None, ...]:
    try:
        found = {at: Default(text, None if data is None else bytes.fromhex(data)) for at, text, data in rows}
    except ValueError:
        raise MalformedRecord("a default is not hexadecimal") from None
    defaults = tuple(map(found.get, range(len(params))))
    for default, param in zip(defaults, params, strict=True):
        if default and default.data and len(default.data) != param.size:
            raise MalformedRecord("a default does not have its parameter's size")
    return defaults


def _decode_field(row: _FieldRow, structs: list[Struct]) -> Field:
    return Field(Param(*row[:6], _struct_at(row[6], structs)), *row[7:])


def _struct_at(position: int | None, structs: list[Struct]) -> Struct | None:
    if position is not None and not 0 <= position < len(structs):
        raise MalformedRecord("a layout is missing")
    return None if position is None else structs[position]


def _decode_structs(rows: list[_StructRow]) -> list[Struct]:
    structs: list[Struct] = []
    depths: list[int] = []
    field_counts: list[int] = []  # These include the fields of nested structs.
    for row in rows:
        fields = tuple(_decode_field(each, structs) for each in row.fields or ())
        nested = [each[6] for each in row.fields or () if each[6] is not None]
        depths.append(1 + max((depths[at] for at in nested), default=0))
        field_counts.append(len(fields) + sum(field_counts[at] for at in nested))
        if depths[-1] > MAX_NESTING + 1 or field_counts[-1] > MAX_FIELDS:
            raise MalformedRecord("a layout is too deep or has too many fields")
        structs.append(Struct(row.size, None if row.fields is None else fields, row.alignment, row.kind))
    return structs


def description(content: bytes) -> dict[str, Any]:
    """The description of the request, from an entry that `decode` accepts."""
    return dict(_split(content)[0]["about"])


def without_log(content: bytes, description: Mapping[str, Any]) -> bytes:
    """An entry that `decode` accepts, without the compiler's messages and with another description."""
    header, image = _split(content)
    return _join(header | {"log": "", "about": description}, image)
