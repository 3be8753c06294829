"""The NVRTC backend. NVRTC gives no preprocessed text, so the key holds the raw source and the headers' content."""

from __future__ import annotations

from jitcache.toolchain.nvrtc.compile import Output, compile_unit
from jitcache.toolchain.nvrtc.dependencies import find_dependencies, headers_unchanged, leaks_path
from jitcache.toolchain.nvrtc.key import key_material
from jitcache.toolchain.nvrtc.preprocess import Unit, preprocess
from jitcache.toolchain.nvrtc.signatures import read_signatures


class NvrtcBackend:
    """The stages of an NVRTC build, each of which has a module. `toolchain.backend.Backend` documents them."""

    preprocess = staticmethod(preprocess)
    key = staticmethod(key_material)
    dependencies = staticmethod(find_dependencies)
    compile = staticmethod(compile_unit)
    read_signatures = staticmethod(read_signatures)

    def matches_key(self, unit: Unit, output: Output) -> bool:
        """NVRTC read the headers itself after they were hashed, and may have used a path that the key lacks."""
        return headers_unchanged(unit) and not leaks_path(unit, output.described.ptx)
