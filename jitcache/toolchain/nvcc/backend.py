"""The nvcc backend. It preprocesses once, and then compiles exactly the text that it hashed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies
from jitcache.core.request import Request
from jitcache.toolchain.backend import BuildContext, KeyMaterial
from jitcache.toolchain.cxx.text import readable
from jitcache.toolchain.nvcc.preprocess import preprocess

if TYPE_CHECKING:
    from jitcache.toolchain.nvcc.compile import Output
    from jitcache.toolchain.nvcc.unit import Unit


class NvccBackend:
    """The stages of an nvcc build. `toolchain.backend.Backend` documents them.

    The later stages are imported where they are used, so that the preprocessor need not wait for that.
    """

    preprocess = staticmethod(preprocess)

    def key(self, unit: Unit) -> KeyMaterial:
        from jitcache.toolchain.nvcc.key import key_material

        return key_material(unit)

    def dependencies(self, unit: Unit) -> Dependencies | None:
        from jitcache.toolchain.nvcc.dependencies import find_dependencies

        return find_dependencies(unit)

    def compile(self, unit: Unit) -> Output:
        from jitcache.toolchain.nvcc.compile import compile_unit

        return compile_unit(unit)

    def read_signatures(self, unit: Unit, output: Output) -> Binary:
        from jitcache.toolchain.nvcc.signatures import read_signatures

        return read_signatures(unit, output)

    def matches_key(self, unit: Unit, output: Output) -> bool:
        """Only the tools can have changed, since the compiler was given the very text that was hashed."""
        return unit.dry_run.tool_stamps() == unit.tools.stamps


def preprocessed_text(request: Request, context: BuildContext) -> str:
    """The source after nvcc's preprocessor."""
    return readable(preprocess(request, context).passes[0].text.render())
