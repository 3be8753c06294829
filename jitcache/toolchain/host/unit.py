"""One source of a library, once it is preprocessed."""

from __future__ import annotations

import os

from jitcache.toolchain.host.entries import HEADER_FILE, EntryWriter
from jitcache.toolchain.nvcc.unit import Unit


class ObjectUnit:
    """A source as the `host` and the `device` see it. Plain C++ has only the first."""

    def __init__(self, host: Unit, device: Unit | None) -> None:
        self.host, self.device = host, device
        #: The files that have made the request, beside those of the compiler.
        self.generators: list[str] = []
        self.units = [host, device] if device else [host]
        self.writer = EntryWriter(host.passes[0].text, host.command)

    def host_tools(self) -> list[str]:
        """The files that turn the host's text into an object, beside the compiler's driver."""
        folder = self.host.dry_run.variables.get("INCLUDES", "").partition("-I")[2].partition('"')[0]
        paths = [self.host.dry_run.program("as") or "", os.path.join(folder, "crt", "host_runtime.h")]
        return [*self.host.host.tools(), *filter(os.path.isfile, paths), str(HEADER_FILE)]
