"""Reading the arch, kernels and variables of a cubin, PTX or fatbin, with no other source of information."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitcache.core.lru import LruCache
from jitcache.errors import UsageError
from jitcache.toolchain.ptx import parser
from jitcache.toolchain.ptx.variables import Declared, declared_variables, dynamic_shared

_ELF = b"\x7fELF"
_FATBIN = b"\x50\xed\x55\xba"
_LTOIR = (b"\xed\x43\x4e\x7f", b"BC\xc0\xde")
_EM_CUDA, _ET_REL = 190, 1
_SHT_SYMTAB, _SHT_RELA = 2, 4
_STT_OBJECT, _STT_FUNC, _STT_TLS, _STT_CUDA_OBJECT = 1, 2, 6, 13
_DT_NEEDED, _DT_SONAME = 1, 14
_NO_CODE = (".rela.debug", ".rela.eh_frame")
_STO_ENTRY = 0x10
_SYMBOL = struct.Struct("<IBBHQQ")
_VARIABLE_SECTIONS = (".nv.global", ".nv.constant3")
_ATTRIBUTE_PARAM, _ATTRIBUTE_LARGE_PARAM, _ATTRIBUTE_REGISTERS, _ATTRIBUTE_FRAME = 0x17, 0x45, 0x2F, 0x11
_ATTRIBUTE_REQUIRED_BLOCK, _ATTRIBUTE_BLOCKS_ARE_CLUSTERS = 0x10, 0x5B
#: The attributes of a kernel that hold indexes of symbols, which depend on what else is in the binary.
_ATTRIBUTES_WITH_SYMBOLS = (0x0A, 0x0F)
#: From CUDA 13, this attribute of `.nv.compat` marks code for an arch with the suffix `a`. Before, an ELF flag did.
_ATTRIBUTE_SPECIFIC = 9
#: A section with code or with the first values of data, and the function that it belongs to, if any.
_CODE_SECTION = re.compile(r"(\.text|\.nv\.constant[1-35-9]|\.nv\.global\.init)(?:\.(.+))?")


class KernelInfo(NamedTuple):
    """What a binary says about a kernel. `sizes` has the bytes of each parameter."""

    sizes: tuple[int, ...]
    #: For each parameter, whether it is an aggregate. This is known only for PTX.
    aggregates: tuple[bool, ...] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None


class Contents(NamedTuple):
    """What a binary holds. Kernels and variables are given by their symbols."""

    arch: str
    kernels: dict[str, KernelInfo]
    variables: list[str]
    #: The kernels and device functions of PTX, with their code.
    functions: Sequence[parser.Function] = ()
    #: What PTX says of each variable.
    declared: Mapping[str, Declared] = {}
    #: The symbols under which PTX uses dynamic shared memory.
    shared: Sequence[str] = ()


def kind_of(image: bytes) -> str | None:
    """The format of an image: `cubin`, `ptx`, `fatbin`, `ltoir`, `object`, `library`, or None for any other."""
    if image.startswith(_ELF):
        return "cubin" if int.from_bytes(image[18:20], "little") == _EM_CUDA else "object"
    if image.startswith(_FATBIN):
        return "fatbin"
    if image.startswith(_LTOIR):
        return "ltoir"
    if image.startswith(b"!<arch>\n"):
        return "library"
    return "ptx" if re.search(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*\.version\s+\d", image) else None


def read(image: bytes) -> Contents:
    """Read an image. Raises `UsageError` if it is damaged or cut short, since the driver would read past its end."""
    kind = kind_of(image)
    try:
        if kind == "ptx":
            return read_ptx(image)
        if kind == "cubin":
            return _read_cubin(image)
        if kind == "fatbin":
            return _read_fatbin(image)
    except (struct.error, IndexError, OverflowError, ValueError):
        raise UsageError(f"this {kind} is cut short or damaged. Build or copy it again.") from None
    return Contents("", {}, [])


def is_intact(image: bytes, kind: str) -> bool:
    """Whether `image` is a binary of this kind. A cubin or fatbin must also be complete."""
    try:
        read(image if kind in ("cubin", "fatbin") else b"")
    except UsageError:
        return False
    return kind_of(image) == kind


def read_ptx(image: bytes) -> Contents:
    """Read PTX. This never raises, and finds nothing in empty text."""
    text = parser.without_comments(image)
    functions = parser.functions(text)
    kernels = {
        name: KernelInfo(tuple(each.size for each in parameters), tuple(each.is_aggregate for each in parameters))
        for name, is_kernel, parameters, *_ in functions
        if is_kernel
    }
    target = re.search(r"\.target\s+(?:sm|compute)_(\w+)", text)
    declared = declared_variables(text)
    arch = f"compute_{target[1]}" if target else ""
    return Contents(arch, kernels, list(declared), functions, declared, dynamic_shared(text))


def _string(strings: bytes, at: int) -> str:
    return strings[at : strings.index(b"\0", at)].decode("latin-1")


class _Section(NamedTuple):
    """The start of a section's header. `link` is the index of the table that its symbols or their names are in."""

    name_at: int
    kind: int
    offset: int
    size: int
    link: int
    #: For relocations, the section that they apply to.
    target: int


class _Elf:
    """The sections of an ELF file. Raises `ValueError`, `IndexError` or `struct.error` if it is damaged."""

    def __init__(self, image: bytes) -> None:
        segments_at, table, self.flags, _, segment_size, segments, _, count, names_index = struct.unpack_from(
            "<QQIHHHHHH", image, 32
        )
        if segments_at + segment_size * segments > len(image) or table + 64 * count > len(image):
            raise ValueError
        self._image = image
        if table and not count:  # The first section holds the numbers that are too large for the header.
            count, large_index = struct.unpack_from("<QI", image, table + 32)
            names_index = large_index or names_index
        self.sections = [_Section(*struct.unpack_from("<II16xQQII", image, table + 64 * at)) for at in range(count)]
        names = self.content(self.sections[names_index])
        self.names = [_string(names, section.name_at) for section in self.sections]
        self.by_name = dict(zip(self.names, self.sections, strict=True))

    def content(self, section: _Section) -> bytes:
        if section.offset + section.size > len(self._image):
            raise ValueError
        return self._image[section.offset : section.offset + section.size]

    def attributes(self, name: str) -> Iterator[tuple[int, bytes]]:
        """Each attribute of a `.nv.info` or `.nv.compat` section, with its value. A missing section has none."""
        data, at = self.content(self.by_name[name]) if name in self.by_name else b"", 0
        while at + 4 <= len(data):
            form, attribute, size = struct.unpack_from("<BBH", data, at)
            at += 4
            if form == 4:
                yield attribute, data[at : at + size]
                at += size
            else:
                yield attribute, data[at - 2 : at]

    def relocations(self, name: str) -> Iterator[tuple[object, ...]]:
        """Each address that the driver writes into a section: where, how, and to which place or external symbol."""
        for own_name, section in zip(self.names, self.sections, strict=True):
            if own_name in (".rel" + name, ".rela" + name):
                table = self.sections[section.link]
                symbols, strings = self.content(table), self.content(self.sections[table.link])
                form = "<QIIq" if section.kind == _SHT_RELA else "<QII"
                for offset, kind, number, *addend in struct.iter_unpack(form, self.content(section)):
                    at, _, _, home, value, _ = _SYMBOL.unpack_from(symbols, number * _SYMBOL.size)
                    place = self.names[home] if 0 < home < len(self.names) else _string(strings, at)
                    yield offset, kind, addend, value, "" if place == name else place


def instructions_of(cubin: bytes, symbol: str) -> bytes:
    """A kernel's instructions. They are empty if the cubin has no such kernel."""
    elf = _Elf(cubin)
    return elf.content(section) if (section := elf.by_name.get(f".text.{symbol}")) else b""


class HostSymbol(NamedTuple):
    """A symbol of an object file for the CPU."""

    name: str
    #: The name of its section, which is empty if it is not defined here.
    section: str
    #: That section's position.
    home: int
    size: int
    is_data: bool
    is_global: bool


#: A link asks for each object's symbols several times.
_symbols: LruCache[bytes, Sequence[HostSymbol]] = LruCache(16, max_bytes=16 << 20)


def host_symbols(image: bytes) -> Sequence[HostSymbol]:
    """The symbols of an object file."""
    return _symbols.get(image) or _symbols.put(image, _read_host_symbols(image), len(image))


def _read_host_symbols(image: bytes) -> list[HostSymbol]:
    elf = _Elf(image)
    table = elf.by_name[".symtab"]
    strings, found = elf.content(elf.sections[table.link]), []
    for at, info, _, home, _, size in _SYMBOL.iter_unpack(elf.content(table)):
        section = elf.names[home] if home < len(elf.names) else "?"
        found.append(
            HostSymbol(_string(strings, at), section, home, size, info & 15 in (_STT_OBJECT, _STT_TLS), info >> 4 > 0)
        )
    return found


def host_references(image: bytes) -> set[tuple[int, int]]:
    """The position of each section of an object file, with that of each symbol to which its code or data refers."""
    elf = _Elf(image)
    tables = (each for name, each in zip(elf.names, elf.sections, strict=True) if not name.startswith(_NO_CODE))
    return {
        (section.target, symbol)
        for section in tables
        if section.kind == _SHT_RELA
        for (symbol,) in struct.iter_unpack("<12xI8x", elf.content(section))
    }


def fatbins_in(image: bytes, symbol: str = "") -> Iterator[bytes]:
    """The fatbins of a shared library, or those that show a symbol."""
    elf, at = _Elf(image), 0
    data = elf.content(elf.by_name[".nv_fatbin"]) if ".nv_fatbin" in elf.by_name else b""
    while (at := data.find(_FATBIN, at)) >= 0:
        end = at + sum(struct.unpack_from("<HQ", data, at + 6))
        if symbol.encode() in data[at:end]:
            yield data[at:end]
        at = end


def needed_libraries(image: bytes) -> list[str]:
    """The names of the shared libraries that a shared library loads."""
    return _dynamic_names(image, _DT_NEEDED)


def has_soname(image: bytes) -> bool:
    """Whether a shared library names itself. What is linked with one that does not holds its path."""
    return not image.startswith(_ELF) or bool(_dynamic_names(image, _DT_SONAME))


def _dynamic_names(image: bytes, wanted: int) -> list[str]:
    elf = _Elf(image)
    table = elf.by_name[".dynamic"]
    strings = elf.content(elf.sections[table.link])
    return [_string(strings, at) for tag, at in struct.iter_unpack("<qQ", elf.content(table)) if tag == wanted]


def _parameter_sizes(elf: _Elf, symbol: str) -> tuple[int, ...]:
    sizes = {}
    for attribute, value in elf.attributes(".nv.info." + symbol):
        if attribute in (_ATTRIBUTE_PARAM, _ATTRIBUTE_LARGE_PARAM):
            _, ordinal, _, packed = struct.unpack("<IHHI", value)
            sizes[ordinal] = packed >> 18 if attribute == _ATTRIBUTE_PARAM else packed & 0xFFFF
    return tuple(sizes[ordinal] for ordinal in sorted(sizes))


def code_of(image: bytes, symbol: str) -> list[bytes]:
    """The pieces of an intact image that decide what one of its kernels does.

    In a cubin, that leaves out the other kernels, names and line numbers. Any other image counts whole.
    """
    if kind_of(image) != "cubin":
        return [image, symbol.encode()]
    elf, kernels, pieces = _Elf(image), _read_cubin(image).kernels, {}
    # These hold what the code does not show, such as the size of a cluster.
    attributes = [each for each in elf.attributes(".nv.info." + symbol) if each[0] not in _ATTRIBUTES_WITH_SYMBOLS]
    for name, section in elf.by_name.items():
        if (found := _CODE_SECTION.fullmatch(name)) and (found[2] == symbol or found[2] not in kernels):
            relocations = repr(list(elf.relocations(name))).encode()
            pieces[found[1], found[2] != symbol, name] = elf.content(section) + relocations
    return [repr((kernels.get(symbol), attributes)).encode(), *(pieces[key] for key in sorted(pieces))]


def _read_cubin(image: bytes) -> Contents:
    elf, is_new_abi = _Elf(image), image[8] >= 8  # The flags were rearranged in ABI version 8.
    registers, frames = (
        dict(struct.unpack("<II", value) for name, value in elf.attributes(".nv.info") if name == wanted)
        for wanted in (_ATTRIBUTE_REGISTERS, _ATTRIBUTE_FRAME)
    )
    arch = elf.flags >> 8 & 0xFF if is_new_abi else elf.flags & 0xFF
    # From sm_90, a kernel's shared memory includes 1 KiB that the system reserves, once the code has been linked.
    reserved = 1024 if arch >= 90 and image[16] != _ET_REL else 0
    kernels, variables = {}, []
    for table in (section for section in elf.sections if section.kind == _SHT_SYMTAB):
        strings = elf.content(elf.sections[table.link])
        for number, (at, info, other, home, _, _) in enumerate(_SYMBOL.iter_unpack(elf.content(table))):
            symbol, kind = _string(strings, at), info & 15
            if not 0 < home < len(elf.sections):
                continue
            if kind == _STT_FUNC and other & _STO_ENTRY:
                shared = elf.by_name.get(".nv.shared." + symbol)
                kernels[symbol] = KernelInfo(
                    sizes=_parameter_sizes(elf, symbol),
                    registers=registers.get(number),
                    shared_bytes=max(0, shared.size - reserved) if shared else 0,
                    local_bytes=frames.get(number),
                )
            elif kind in (_STT_OBJECT, _STT_CUDA_OBJECT) and elf.names[home].startswith(_VARIABLE_SECTIONS):
                variables.append(symbol)
    has_flag = elf.flags & (8 if is_new_abi else 0x800)
    specific = has_flag or (_ATTRIBUTE_SPECIFIC, b"\1\0") in elf.attributes(".nv.compat")
    return Contents(f"sm_{arch}{'a' if specific else ''}", kernels, variables)


def fatbin_members(image: bytes) -> Iterator[tuple[str, bytes]]:
    """The arch and the payload of each member of a fatbin. A compressed payload is not unpacked."""
    at, size = struct.unpack_from("<HQ", image, 6)
    end = at + size
    if end > len(image):
        raise ValueError
    while at < end:
        kind, _, header, payload, _, _, _, arch = struct.unpack_from("<HHIQIIII", image, at)
        if header < 32 or at + header + payload > end:
            raise ValueError
        flags = int.from_bytes(image[at + 40 : at + 44], "little") if header >= 48 else 0
        suffix = "a" if flags & 1 << 20 else "f" if flags & 1 << 21 else ""
        yield f"{'sm' if kind == 2 else 'compute'}_{arch}{suffix}", image[at + header : at + header + payload]
        at += header + payload


def _read_fatbin(image: bytes) -> Contents:
    members = list(fatbin_members(image))
    kernels: dict[str, KernelInfo] = {}
    variables: list[str] = []
    for _, payload in members:
        if payload.startswith(_ELF):
            contents = _read_cubin(payload)
            kernels.update(contents.kernels)
            variables += contents.variables
    return Contents(",".join(arch for arch, _ in members), kernels, variables)


def required_block(image: bytes, symbol: str, loaded: tuple[int, int]) -> tuple[tuple[int, ...], bool] | None:
    """The block that a kernel requires, or (), and whether its grid counts clusters. None if its code is compressed.

    `loaded` has the real and the virtual arch of the code that the driver chose, as in (90, 90).
    """
    if kind_of(image) == "object":
        return next(filter(None, (required_block(each, symbol, loaded) for each in fatbins_in(image, symbol))), None)
    if image.startswith(_FATBIN):
        members = [(arch.rstrip("af"), payload) for arch, payload in fatbin_members(image)]
        archs = (f"sm_{loaded[0]}", f"compute_{loaded[1]}")
        image = next((payload for wanted in archs for arch, payload in members if arch == wanted), b"")
    if image.startswith(_ELF):
        found = dict(_Elf(image).attributes(".nv.info." + symbol))
        block, counts_clusters = found.get(_ATTRIBUTE_REQUIRED_BLOCK), _ATTRIBUTE_BLOCKS_ARE_CLUSTERS in found
        return struct.unpack("<3I", block) if block else (), counts_clusters
    for function in parser.functions(parser.without_comments(image)):
        if function.name == symbol:
            sizes = re.search(r"\.reqntid\s([\w\s,]+)", function.directives)
            required = tuple(int(size, 0) for size in sizes[1].split(",")) if sizes else ()
            return required, ".blocksareclusters" in function.directives
    return None
