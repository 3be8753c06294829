"""The first stage of an nvcc build: running the preprocessor for each arch. `unit` reads what it wrote.

A process's first miss imports the rest of the backend while nvcc runs, so this module imports only what starts it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jitcache.core import log
from jitcache.core.request import Request
from jitcache.errors import CompileError, ToolchainError
from jitcache.toolchain import process
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.nvcc import installation
from jitcache.toolchain.nvcc.command import (
    INCLUDE_LEVEL,
    Command,
    make_command,
    preprocessor_arguments,
    write_main_file,
)
from jitcache.toolchain.nvcc.prelude import resuming

if TYPE_CHECKING:
    from jitcache.toolchain.nvcc.dry_run import Tools
    from jitcache.toolchain.nvcc.unit import Unit


def preprocess(request: Request, context: BuildContext) -> Unit:
    """Preprocess a request. For a device that is newer than nvcc, the target becomes PTX that the device can run."""
    try:
        return _preprocess_request(request, context)
    except installation.UnknownArchError as error:
        if not (request.native and error.substitute):
            raise ToolchainError(str(error)) from None
        log.info("this GPU is newer than nvcc, so it gets PTX for %s", error.substitute)
        request = request._replace(arch=(error.substitute,), target="object" if request.target == "object" else "ptx")
        return _preprocess_request(request, context)._replace(fallback=True)


def _preprocess_request(request: Request, context: BuildContext) -> Unit:
    """Preprocess, and repeat that with the source copied into the main file if it expands `__INCLUDE_LEVEL__`."""
    try:
        return _preprocess_command(make_command(request, context))
    except CompileError as error:
        if INCLUDE_LEVEL not in error.stderr:
            raise
    return _preprocess_command(make_command(request, context, copies_source=True))


def _preprocess_command(command: Command) -> Unit:
    """Preprocess each pass, or only what follows a saved prelude, and meanwhile query nvcc."""
    context, resumed = command.context, resuming.find(command)
    leading_includes = 0 if resumed else write_main_file(command)
    arguments = resumed.write_input() if resumed else preprocessor_arguments(command)
    with contextlib.ExitStack() as running:

        def start(arguments: Sequence[str]) -> process.Child:
            return running.enter_context(process.started([command.nvcc, *arguments], command.environ, context.folder))

        # Only the dry run can list the passes of a fatbin.
        children = [] if command.request.target == "fatbin" else [start(arguments)]
        finish_query = _query_nvcc(command, start)
        from jitcache.toolchain.nvcc import runner, unit

        if resumed:
            resumed.parse_ahead()
        tools = finish_query()
        children = children or list(map(start, unit.arguments_of_passes(command, tools.dry_run)))
        # This imports all the later stages, at a time when there is nothing else to do.
        from jitcache.toolchain.nvcc import key  # noqa: F401

        if context.reads_signatures:
            from jitcache.toolchain.nvcc import signatures  # noqa: F401

        ended = (child.wait(context.deadline) for child in children)
        results = [runner.preprocessing_result(command, result, index) for index, result in enumerate(ended)]
    return unit.make_unit(command, tools, results, resumed, leading_includes)


def _query_nvcc(command: Command, start: Callable[[Sequence[str]], process.Child]) -> Callable[[], Tools]:
    """Start `nvcc --dryrun` and `nvcc --version`, and return the function that waits for what they say.

    This process remembers that for as long as the tools are unchanged.
    """
    from jitcache.toolchain.nvcc.dry_run import DryRun, cached_tools, examine_tools

    flags, context = command.flags, command.context
    arguments = [*command.phase, *flags.arch, *flags.common, *flags.preprocessor]
    key = (command.nvcc, tuple(arguments), frozenset(command.environ.items()), process.working_directory())
    if cached := cached_tools(key):
        return lambda: cached
    # The steps of an object are run as they are listed, so their files need fixed names.
    kept = ["--keep", "--keep-dir", context.folder] if command.request.target == "object" else []
    listing = start(["--dryrun", *arguments, *kept, command.main_file, "-o", os.path.join(context.folder, "output")])
    versioning = start(["--version"])

    def finish() -> Tools:
        from jitcache.toolchain.nvcc.runner import Runner

        version = versioning.wait(context.deadline).stdout
        runner = Runner(command, installation.short_version(version))
        installation.check_target(command.request.target, runner.compiler)
        listed = runner.check(listing.wait(context.deadline), "nvcc refused the options")
        dry_run = DryRun(listed.stderr + listed.stdout, command.nvcc, command.environ, context.folder)
        tools = examine_tools(key, dry_run, version)
        if context.hash_ahead and tools.fingerprint:  # The digest of a tool that has just changed is not remembered.
            context.hash_ahead(dry_run.device_tool_files())
        return tools

    return finish
