"""The key stage of an nvcc build: listing all that decides its result."""

from __future__ import annotations

from jitcache.toolchain import ask_wrappers, process
from jitcache.toolchain.backend import KeyMaterial
from jitcache.toolchain.cxx import linkage
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.nvcc.unit import Unit


def key_material(unit: Unit) -> KeyMaterial:
    """The tools, the flags and the preprocessed code. Empty fields separate the lists.

    Any change to the fields, or to their order, makes every stored entry miss.
    """
    request, dry_run = unit.command.request, unit.dry_run
    fields = [unit.tools.version, *dry_run.identity(unit.command.context.digest), ""]
    fields += [*unit.command.flags.keyed, "", *request.name_expressions, ""]
    fields += [unit.arch, request.target, linkage.key_field(unit.linkage)]
    fields.append(process.working_directory() if dry_run.has_line_info else "")
    if unit.tools.fingerprint is None and dry_run.has_script_with_logic(dry_run.device_tool_files()):
        fields.append(ask_wrappers.answer(request, unit.command.context.environ, afresh=True) or "")
    embeds_source = any("-show-src" in step for step in dry_run.steps)
    return KeyMaterial(
        fields=[*map(encode, fields), *map(unit.key_of, unit.passes)],
        compiler=unit.runner.compiler,
        log=unit.log,
        fallback=unit.fallback,
        uncacheable="the PTX holds the source's comments" if embeds_source else None,
    )
