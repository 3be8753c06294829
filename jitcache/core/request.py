"""What a build is asked to make."""

from typing import NamedTuple

#: What diagnostics and `__FILE__` call a source that came as text.
SOURCE_NAME = "kernel.cu"


class Request(NamedTuple):
    """The arguments that decide a build's result, validated, in canonical form and with the settings applied.

    Recordings and pickles store these fields, so a change to them is a new version of both formats.
    """

    source: str
    #: The absolute path of the file that `source` was read from, or None for text.
    path: str | None
    options: tuple[str, ...]
    #: Empty where `options` name the arch.
    arch: tuple[str, ...]
    code: str | None
    target: str
    backend: str
    no_extern_c: bool
    include_dirs: tuple[str, ...]
    defines: tuple[tuple[str, str], ...]
    headers: tuple[tuple[str, str], ...]
    name_expressions: tuple[str, ...]
    #: The compiler that the user named, or None to search for one.
    nvcc: str | None
    #: Whether the arch is the current device's. PTX will then do if the compiler is too old to know that arch.
    native: bool

    @property
    def filename(self) -> str:
        return self.path or SOURCE_NAME
