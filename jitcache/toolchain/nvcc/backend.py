"""The nvcc backend. It preprocesses once, and then compiles exactly the text that it hashed."""

from __future__ import annotations

from jitcache.core.request import Request
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx.text import readable
from jitcache.toolchain.nvcc.compile import Output, compile_unit
from jitcache.toolchain.nvcc.dependencies import find_dependencies
from jitcache.toolchain.nvcc.key import key_material
from jitcache.toolchain.nvcc.preprocess import Unit, preprocess
from jitcache.toolchain.nvcc.signatures import read_signatures


class NvccBackend:
    """The stages of an nvcc build, each of which has a module. `toolchain.backend.Backend` documents them."""

    preprocess = staticmethod(preprocess)
    key = staticmethod(key_material)
    dependencies = staticmethod(find_dependencies)
    compile = staticmethod(compile_unit)
    read_signatures = staticmethod(read_signatures)

    def matches_key(self, unit: Unit, output: Output) -> bool:
        """Only the tools can have changed, since the compiler was given the very text that was hashed."""
        return unit.dry_run.tool_stamps() == unit.tools.stamps


def preprocessed_text(request: Request, context: BuildContext) -> str:
    """The source after nvcc's preprocessor."""
    return readable(preprocess(request, context).passes[0].text.render())
