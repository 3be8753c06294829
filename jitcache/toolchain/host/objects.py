"""The backend for one source of a library. The nvcc backend's stages serve its host pass and its device passes."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies
from jitcache.core.request import Request
from jitcache.core.threads import side_by_side
from jitcache.toolchain import arch, options
from jitcache.toolchain.backend import BuildContext, KeyMaterial
from jitcache.toolchain.nvcc.preprocess import preprocess

if TYPE_CHECKING:
    from jitcache.toolchain.host.compile import ObjectOutput
    from jitcache.toolchain.host.unit import ObjectUnit
    from jitcache.toolchain.nvcc.unit import Unit

#: The entries' types and the variables that each reaches are read from the object's symbols and sections.
_HOST_FLAGS = "-fPIC,-ffunction-sections,-fdata-sections,-fno-lto"


def _device_request(request: Request) -> Request:
    """The request whose passes over the source are those of the object."""
    real = tuple(name for name in request.arch if not arch.is_virtual(name))
    is_plain = not request.code and not options.mentions(request.options, options.ARCH)
    if is_plain and len(real) == len(set(map(arch.virtual, request.arch))) == 1:
        return request._replace(target="cubin", arch=real)
    return request._replace(target="fatbin")


class ObjectBackend:
    """The stages of an object's build. `toolchain.backend.Backend` documents them.

    As in the nvcc backend, the later stages are imported while the preprocessors run.
    """

    def preprocess(self, request: Request, context: BuildContext) -> ObjectUnit:
        request = request._replace(options=(*request.options, "-Xcompiler", _HOST_FLAGS), no_extern_c=True)
        requests = {"host": request}
        if not request.is_plain_cxx:
            requests["device"] = _device_request(request)

        def run(name: str) -> Unit:
            os.mkdir(folder := os.path.join(context.folder, name))
            return preprocess(requests[name], context._replace(folder=folder, is_for_library=True))

        host, *device = side_by_side(*(partial(run, name) for name in requests))
        from jitcache.toolchain.host.unit import ObjectUnit

        return ObjectUnit(host, device[0] if device else None)

    def key(self, unit: ObjectUnit) -> KeyMaterial:
        from jitcache.toolchain.host.compile import key_material

        return key_material(unit)

    def dependencies(self, unit: ObjectUnit) -> Dependencies | None:
        from jitcache.toolchain.nvcc.dependencies import find_dependencies

        found = [each for each in map(find_dependencies, unit.units) if each is not None]
        if len(found) < len(unit.units):
            return None
        found.append(Dependencies(tools=(*unit.host_tools(), *unit.generators)))
        *lists, pinned = zip(*found, strict=True)
        merged = (tuple(dict.fromkeys(item for items in field for item in items)) for field in lists)
        return Dependencies._make((*merged, any(pinned)))

    def compile(self, unit: ObjectUnit) -> ObjectOutput:
        from jitcache.toolchain.host.compile import compile_object

        return compile_object(unit)

    def read_signatures(self, unit: ObjectUnit, output: ObjectOutput) -> Binary:
        from jitcache.toolchain.host.describe import describe_object

        return describe_object(unit, output)

    def matches_key(self, unit: ObjectUnit, output: ObjectOutput) -> bool:
        return all(each.dry_run.tool_stamps() == each.tools.stamps for each in unit.units)
