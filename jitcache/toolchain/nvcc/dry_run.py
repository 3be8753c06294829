"""The commands that nvcc would run, from `nvcc --dryrun`. They show the effect of any wrapper script or variable."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.lru import LruCache
from jitcache.errors import ToolchainError
from jitcache.toolchain import discovery, options, wrappers
from jitcache.toolchain.search import file_stamp

_QUOTED = r""""((?:[^"\\]|\\.)*)"|'([^']*)'"""
_ARGUMENT = re.compile(rf"""(?:{_QUOTED}|[^\s"])+""")
_CICC_LINE_INFO_FLAGS = ("-g", "--debug_mode", "-generate-line-info", "-show-src", "--gen-opt-info")


def _arguments(line: str) -> list[str]:
    def unquoted(match: re.Match[str]) -> str:
        return re.sub(r'\\(["\\])', r"\1", match[1]) if match[1] else match[2] or match[3] or ""

    return [re.sub(rf"""{_QUOTED}|\\(["\\])""", unquoted, word[0]) for word in _ARGUMENT.finditer(line)]


def _script_identity(text: str) -> str:
    """What the result key holds of a wrapper script: its lines without paths, or "" if it only forwards."""
    lines = wrappers.commands_in(text) if wrappers.has_logic(text) else []
    return re.sub(r"""(?<![\w$}.])/[^\s"';|&()<>]+""", "/", "\n".join(lines))


class DryRun:
    """The parsed `output` of a dry run. `folder` is the temporary folder of the build that made it."""

    def __init__(self, output: str, nvcc: str, environ: Mapping[str, str], folder: str) -> None:
        self._nvcc, self._environ, self._folder = nvcc, environ, folder
        self.variables: dict[str, str] = {}
        #: The host compiler's preprocessing commands, and the commands that come after them.
        self.preprocessing: list[list[str]] = []
        self.steps: list[list[str]] = []
        for line in output.split("\n"):
            if setting := re.match(r"#\$ (\w+)=(.*)", line):
                self.variables[setting[1]] = setting[2].strip()
            elif line.startswith("#$ ") and not line.startswith("#$ rm "):
                command = _arguments(line[3:])
                (self.preprocessing if "-E" in command else self.steps).append(command)
        if not self.steps:
            raise ToolchainError(
                f"{nvcc} does not act like nvcc: --dryrun listed no commands. Check JITCACHE_NVCC and PATH."
            )
        self.preprocessing = self.preprocessing or self.steps  # Plain C++ is preprocessed and compiled in one step.

    def steps_in(self, folder: str) -> list[list[str]]:
        """The steps with their programs' paths, for a build in another temporary folder."""
        moved = ([word.replace(self._folder, folder) for word in step] for step in self.steps)
        return [[self.program(name) or name, *arguments] for name, *arguments in moved]

    def commands(self, tool: str) -> list[list[str]]:
        """The steps that run `tool`."""
        return [command for command in self.steps if os.path.basename(command[0]) == tool]

    @property
    def virtual_archs(self) -> list[str]:
        """The virtual arch of each pass over the source."""
        return [command[command.index("-arch") + 1] for command in self.commands("cicc") if "-arch" in command]

    @property
    def real_archs(self) -> list[str]:
        """The arch of each run of ptxas."""
        return [word[6:] for command in self.commands("ptxas") for word in command if word.startswith("-arch=sm_")]

    @property
    def has_line_info(self) -> bool:
        """Whether the output refers to the source's files and lines."""
        return any(word in _CICC_LINE_INFO_FLAGS for command in self.commands("cicc") for word in command)

    @property
    def is_debug(self) -> bool:
        """Whether the output describes types and variables for a debugger."""
        return any("-g" in command for command in self.commands("cicc"))

    def fatbin_members(self) -> list[tuple[str, str]]:
        """Each member's code, such as `sm_90`, `compute_90` or `lto_90`, and the virtual arch of its pass."""
        producers = {command[-1]: command for command in self.steps if "-o" in command[-2:]}
        producers.update(
            {word: c for c in self.commands("cicc") for before, word in pairwise(c) if before in ("-o", "-olto")}
        )
        members = []
        for word in self.commands("fatbinary")[-1]:
            if image := re.fullmatch(r"--image3=kind=(\w+),sm=(\w+),file=(.*)", word):
                producer = producers[image[3]]
                if "-arch" not in producer:  # This is ptxas, so go back to the pass that wrote its input.
                    producer = next(producers[word] for word in producer[:-1] if word in producers)
                prefix = {"elf": "sm", "ptx": "compute"}.get(image[1], "lto")
                members.append((f"{prefix}_{image[2]}", producer[producer.index("-arch") + 1]))
        return members

    def program(self, name: str) -> str | None:
        """The file that nvcc's shell would run for `name`."""
        name = re.sub(r"\$(\w+)", lambda match: self.variables.get(match[1]) or self._environ.get(match[1], ""), name)
        return shutil.which(name, path=self.variables.get("PATH") or self._environ.get("PATH", os.defpath))

    def _device_tools(self) -> list[str]:
        """The files of the real nvcc, of libdevice, and of the program in each step."""
        here = self.variables.get("_HERE_", "")
        library = self.variables.get("NVVMIR_LIBRARY_DIR") or self._environ.get("NVVMIR_LIBRARY_DIR", "")
        programs = [self.program(name) for name in dict.fromkeys(command[0] for command in self.steps)]
        paths = [os.path.join(here, "nvcc"), os.path.join(library, "libdevice.10.bc"), *programs]
        return [path for path in paths if path and os.path.isfile(path)]  # Tools inside a container cannot be seen.

    def _scripts(self, programs: list[str]) -> Iterator[tuple[str, str | None]]:
        """Each of the programs and each program that a script among them names, with its text if it is a script."""
        queue = list(dict.fromkeys(programs))
        for path in queue:
            text = wrappers.script_text(path) if os.access(path, os.R_OK) else None
            yield path, text
            queue += [named for named in wrappers.programs_named(text or "") if named not in queue]

    def has_script_with_logic(self, programs: Iterable[str]) -> bool:
        """Whether one of these programs, or one that they run, is a script that may choose what to run."""
        return any(wrappers.has_logic(text) for _, text in self._scripts(list(programs)) if text)

    def _files_named(self, commands: list[list[str]]) -> list[str]:
        return options.files_named(word for command in commands for word in command[1:] if self._folder not in word)

    def device_tool_files(self) -> list[str]:
        """The device tools, and the programs that any scripts among them run."""
        return [path for path, _ in self._scripts(self._device_tools())]

    def identity(self, digest: Callable[[str], str]) -> list[str]:
        """The key's fields for the tools and flags that compile the preprocessed text. They hold no local path."""
        fields = [digest(path) for path in self.device_tool_files()]
        fields += filter(None, (_script_identity(text) for _, text in self._scripts([self._nvcc]) if text))
        for command in self.steps:
            flags = (word for word in command[1:] if self._folder not in word and "tmpxft_" not in word)
            fields += [os.path.basename(command[0]), *flags]
        return fields + [digest(path) for path in self._files_named(self.steps)]

    def tool_stamps(self) -> list[tuple[int, int]]:
        """A value that changes whenever one of the files that `identity` hashes does."""
        return list(map(file_stamp, (self._nvcc, *self.device_tool_files(), *self._files_named(self.steps))))

    def fingerprint(self) -> object | None:
        """A value that stays equal for as long as nvcc would list the same commands.

        It is None if that cannot be told: a script might decide differently next time, or a file changed so recently
        that another change might leave the same timestamp.
        """
        try:
            dependencies = self.dependencies([])
            stats = [os.stat(path) for path in (*dependencies.tools, *(file.path for file in dependencies.files))]
            scripted = self.has_script_with_logic(dependencies.tools)
        except OSError:
            return None
        if scripted or any(stat.st_ctime > time.time() - 2 for stat in stats):
            return None
        return dependencies, [(stat.st_ino, stat.st_ctime_ns) for stat in stats]

    def forced_includes(self) -> list[str]:
        """The headers that flags make the preprocessor read before the source."""
        pairs = (pair for command in self.preprocessing for pair in pairwise(command))
        return list(dict.fromkeys(name for flag, name in pairs if flag in ("-include", "-imacros")))

    def dependencies(self, host_tools: list[str]) -> Dependencies:
        """Everything that the commands depend on, except headers. `host_tools` are the host compiler's programs."""
        host = self.preprocessing[0][0]
        own_path = self.variables.get("PATH", "").removesuffix(self._environ.get("PATH", "")).rstrip(os.pathsep)
        names = [name for name in dict.fromkeys([host, *(command[0] for command in self.steps)]) if "/" not in name]
        programs = [self._nvcc, *self._device_tools(), *filter(None, [self.program(host)]), *host_tools]
        texts = dict(self._scripts(programs))
        profile = os.path.join(self.variables.get("_HERE_", ""), "nvcc.profile")
        tool_searches = [f"which:{name}:{own_path}" for name in names]
        response_files = [
            [c[0], *(w for w in c if w.startswith(("@", "-specs=", "--specs=")))] for c in self.preprocessing
        ]
        variables = {name for text in texts.values() for name in re.findall(r"\$\{?([A-Z][A-Z0-9_]+)", text or "")}
        return Dependencies(
            files=tuple(RootedPath(None, path) for path in self._files_named([*self.steps, *response_files])),
            tools=(*texts, *filter(os.path.isfile, [profile])),
            tool_searches=tuple((lookup, discovery.locate(lookup, None, self._environ)) for lookup in tool_searches),
            variables=tuple(sorted(variables - {"PATH", "PWD", "TMPDIR", "JITCACHE_SECRET", "JITCACHE_REMOTE"})),
        )


class Tools(NamedTuple):
    """What nvcc would run for some flags, and which versions of the tools those are."""

    dry_run: DryRun
    #: The output of `nvcc --version`.
    version: str
    #: `DryRun.tool_stamps` and `DryRun.fingerprint`, from before the tools were hashed.
    stamps: Sequence[tuple[int, int]]
    fingerprint: object | None


# When many variants of a kernel are built, repeating the same dry run would be a tenth of all the work.
_recent: LruCache[Hashable, Tools] = LruCache(8)


def examine_tools(key: Hashable, dry_run: DryRun, version: str) -> Tools:
    """Describe the tools of a dry run. The result is kept under `key`, if a change to them could be noticed."""
    tools = Tools(dry_run, version, dry_run.tool_stamps(), dry_run.fingerprint())
    return _recent.put(key, tools) if tools.fingerprint else tools


def cached_tools(key: Hashable) -> Tools | None:
    """What `examine_tools` kept under `key`, if the tools have not changed since."""
    tools = _recent.get(key)
    return tools if tools and tools.dry_run.fingerprint() == tools.fingerprint else None
