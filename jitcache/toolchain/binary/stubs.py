"""Writing a shared library that has only a name. What is linked with it needs the real library of that name."""

import struct

_SHARED_OBJECT, _STRINGS, _DYNAMIC, _DYNAMIC_SYMBOLS, _SONAME = 3, 3, 6, 11, 14
_HEADER_SIZE = _SECTION_SIZE = 64


def empty_library(soname: str, like: bytes) -> bytes:
    """A 64-bit ELF file with no symbol, for the same CPU as the object `like`."""
    strings = f"\0.dynstr\0.dynsym\0.dynamic\0{soname}\0".encode()
    dynamic = struct.pack("<4Q", _SONAME, strings.index(soname.encode()), 0, 0)
    # Each has its name, its type, its content and the size of an item. The first holds all the names.
    sections = ((b".dynstr", _STRINGS, strings, 0), (b".dynsym", _DYNAMIC_SYMBOLS, bytes(24), 24))
    content, table = b"", bytes(_SECTION_SIZE)
    for name, kind, data, item in (*sections, (b".dynamic", _DYNAMIC, dynamic, 16)):
        at, link, first_global = _HEADER_SIZE + len(content), int(kind != _STRINGS), int(kind == _DYNAMIC_SYMBOLS)
        table += struct.pack("<2I4Q2I2Q", strings.index(name), kind, 0, 0, at, len(data), link, first_global, 1, item)
        content += data + bytes(-len(data) % 8)
    rest = struct.pack("<I3QI6H", 1, 0, 0, _HEADER_SIZE + len(content), 0, _HEADER_SIZE, 0, 0, _SECTION_SIZE, 4, 1)
    return like[:16] + struct.pack("<H", _SHARED_OBJECT) + like[18:20] + rest + content + table
