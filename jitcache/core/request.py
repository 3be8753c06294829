"""What a build is asked to make."""

from typing import NamedTuple

#: What diagnostics and `__FILE__` call a source that came as text.
SOURCE_NAME = "kernel.cu"
#: The targets that hold code for the CPU. An object is one source of a library, and users never ask for it.
HOST_TARGETS = ("library", "object")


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
    #: For a library, the text and the path of each source after the first.
    more_sources: tuple[tuple[str, str | None], ...] = ()

    @property
    def filename(self) -> str:
        return self.path or SOURCE_NAME

    @property
    def sources(self) -> tuple[tuple[str, str | None], ...]:
        """The text and the path of each source."""
        return ((self.source, self.path), *self.more_sources)

    @property
    def is_plain_cxx(self) -> bool:
        """Whether this is an object whose source has no device code."""
        return self.target == "object" and self.filename.endswith((".cpp", ".cc", ".cxx"))
