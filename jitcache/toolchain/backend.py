"""What a backend is: an object with one method for each stage of a build.

    preprocess -> key -> compile -> read_signatures

The cache is asked between `key` and `compile`. A backend keeps no state: each stage returns a value that is passed
to the later stages.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from jitcache.core.binary import Binary
from jitcache.core.deadline import Deadline
from jitcache.core.dependencies import Dependencies, Roots

RequestT = TypeVar("RequestT", contravariant=True)
UnitT = TypeVar("UnitT")
OutputT = TypeVar("OutputT")


class HeaderStore(Protocol):
    """Keeps the work on headers that later builds need not repeat. The key of each item is a list of fields."""

    def fetch_index(self, fields: Sequence[bytes]) -> bytes | None:
        """The content that `store_index` was given."""

    def store_index(self, fields: Sequence[bytes], content: bytes) -> None:
        """Store content that depends on nothing but the fields."""

    def digest_of_index(self, fields: Sequence[bytes]) -> str:
        """A digest of the fields of an index. Those that were used lately are not hashed again."""

    def fetch_prelude(self, fields: Sequence[bytes]) -> bytes | None:
        """The content that `store_prelude` was given, if its dependencies and the flag variables are unchanged."""

    def store_prelude(self, fields: Sequence[bytes], content: bytes, dependencies: Dependencies) -> bool:
        """Store content that was made from these dependencies. Returns False if one changed during the build."""


class BuildContext(NamedTuple):
    """The temporary folder, deadline and environment of one build, and the services that it gets from the cache."""

    #: A private, local folder, which starts empty.
    folder: str
    deadline: Deadline
    environ: Mapping[str, str]
    roots: Roots
    #: Returns the digest of a tool's content, given its path.
    digest: Callable[[str], str]
    #: Writes files, given by name, to a folder that outlives the build, and returns that folder. Debuggers read them.
    persist: Callable[[Mapping[str, bytes]], str]
    #: Whether `folder` will be kept for the user to look at.
    keep: bool = False
    #: None if the compiler must read all headers whole.
    header_store: HeaderStore | None = None
    #: Starts to hash large files side by side, so that `digest` soon has their digests at hand.
    hash_ahead: Callable[[Sequence[str]], None] | None = None
    #: Whether a template argument `long` in a name expression is compiled as `long long`.
    uses_long_long: bool = False
    #: Whether the source is one of a library's, whose name expressions may be host functions, or another source's.
    is_for_library: bool = False
    #: Whether Python will call the result's functions by their signatures. It imports a torch extension instead.
    reads_signatures: bool = True
    #: Folders to search last, whose headers count as the system's and not the user's.
    system_folders: Sequence[str] = ()


class KeyMaterial(NamedTuple):
    """What the cache must know of a build before it is compiled."""

    #: The result key is the md5 of these.
    fields: Sequence[bytes]
    #: The compiler's name and version, as in `nvcc 13.0.88`.
    compiler: str
    #: What the preprocessor printed. It depends on the raw source, so it is stored in the manifest and not the entry.
    log: str = ""
    #: Whether the compiler does not know the device's arch, so that the build makes PTX for an older one.
    fallback: bool = False
    #: If `fields` may not determine the result, the reason. The result is then not cached.
    uncacheable: str | None = None


class Backend(Protocol[RequestT, UnitT, OutputT]):
    """A compiler or linker. `UnitT` is the type of its preprocessed translation unit, and `OutputT` of its output."""

    def preprocess(self, request: RequestT, context: BuildContext) -> UnitT:
        """Find the tools, and read all input. Raises `discovery.NoCompilerError` if the tools are not installed."""

    def key(self, unit: UnitT) -> KeyMaterial:
        """Describe everything that decides the result."""

    def dependencies(self, unit: UnitT) -> Dependencies | None:
        """List what was read, or return None where that is in doubt. This may run on a thread beside `compile`."""

    def compile(self, unit: UnitT) -> OutputT:
        """Run the compiler. Raises `CompileError` or `LinkError` if it refuses the input."""

    def read_signatures(self, unit: UnitT, output: OutputT) -> Binary:
        """Describe the output: its kernels, their parameters and its variables."""

    def matches_key(self, unit: UnitT, output: OutputT) -> bool:
        """Whether the compiler saw exactly what `key` described. It did not if a file changed in the meantime."""
