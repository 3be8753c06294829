"""From a request's options, which are often written for nvcc, to NVRTC's."""

from __future__ import annotations

import re

from jitcache.core.dependencies import RootedPath
from jitcache.core.request import Request
from jitcache.errors import UsageError
from jitcache.toolchain import options

#: nvcc's options that cannot change device code. With `-default-device`, NVRTC always allows what the `--expt` ones do.
_IGNORED = re.compile(
    r"-O[0-3]?|-O=[0-3]|--optimize=[0-3]|-g|--debug|-pg|--profile|-x=cu|-ccbin=.*|-Xlinker=.*|-L.+|-l(?!to$|toir$|ineinfo$).+"
    r"|--?shared|--?cudart=\w+|-t=?\d+|--threads=\d+|--?(?:expt-)?(?:relaxed-constexpr|extended-lambda)"
    r"|--?Wno-deprecated-(?:gpu-targets|declarations)|--?Wreorder|-Wall|-Wextra|-fPIC|--?allow-unsupported-compiler"
    r"|--?forward-unknown-(?:opts|to-host-compiler|to-host-linker)|--?use-local-env|-m64|--machine=64|-Xfatbin=.*|-v|--verbose|-pthread"
)
#: Those of them that can have their value as the next argument.
_TAKE_A_VALUE = ("-O", "--optimize", "-t", "--threads", "-cudart", "--cudart", "-l", "-L")
#: The host compiler's flags that define no macro that device code would test, and change no type.
_HOST_ONLY = re.compile(
    r"-O[0-3sg]?|-g\w*|-f(?:PIC|pic|PIE|pie|visibility=\w+|no-omit-frame-pointer)|-W[\w=+-]+|-w|-pipe|-pthread"
)


def nvcc_only(option: str) -> UsageError:
    return UsageError(f'NVRTC does not take the option {option}. Leave it out, or use backend="nvcc".')


def _with_values(parsed: list[options.Option]) -> list[options.Option]:
    """Join `-O 3` and the like, which the table of options leaves as two arguments."""
    joined: list[options.Option] = []
    for option in parsed:
        if joined and joined[-1].flag in _TAKE_A_VALUE and option.value is None and not option.flag.startswith("-"):
            joined[-1] = options.Option(f"{joined[-1].flag}={option.flag}")
        else:
            joined.append(option)
    return joined


class NvrtcOptions:
    """A request's options, sorted by what NVRTC does with them. The request's `defines` are not among them."""

    def __init__(self, request: Request) -> None:
        #: The options files that were read, NVRTC's flags, and the headers of `-include`.
        self.files: list[str] = []
        self.flags: list[str] = []
        self.forced: list[str] = []
        self._defined = {name for name, _ in request.defines}
        first: list[RootedPath] = []
        last: list[RootedPath] = []
        count = 0
        for given in _with_values(list(options.parse(request.options))):
            for option in _with_values(list(options.expand([given], self.files))):
                if option.flag in options.FOLDER_FLAGS:
                    place = RootedPath(f"I{count}", "") if given == option else RootedPath(None, option.value or ".")
                    count += given == option
                    (first if option.flag == "-I" else last).append(place)
                else:
                    self._add(option)
        #: The user's include folders, in the order that they are searched.
        self.folders = [
            *first,
            *(RootedPath(f"I{count + index}", "") for index in range(len(request.include_dirs))),
            *last,
        ]

    def _add(self, option: options.Option) -> None:
        flag, value = option
        if flag == "-include" and value:
            self.forced.append(value)
        elif flag in options.ARCH_FLAGS:
            raise nvcc_only(flag)
        elif flag in ("-pch", "--pch"):
            raise UsageError("precompiled headers are automatic: leave out -pch")
        elif flag == "-Xptxas" and value:
            self.flags += [f"{flag}={part}" for part in value.split(",")]
        elif flag in ("-res-usage", "--resource-usage"):
            self.flags.append("-Xptxas=-v")
        elif flag == "-Xcompiler":
            for part in re.findall(r'[^\s,"]+', value or ""):
                if not _HOST_ONLY.fullmatch(part):
                    raise nvcc_only(f"-Xcompiler {part}, which could change device code")
        elif flag == "-D" and value and value.partition("=")[0] in self._defined:
            return
        elif not _IGNORED.fullmatch(str(option)):
            self.flags.append(str(option))
