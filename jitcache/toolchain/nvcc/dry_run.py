"""What `nvcc --dryrun` says nvcc would really run, through any wrapper script and environment."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.errors import ToolchainError
from jitcache.toolchain import discovery, options

_ARGUMENT = re.compile(r'(?:"(?:[^"\\]|\\.)*"|[^\s"])+')
_DEBUG = ("-g", "--debug_mode", "-generate-line-info", "-show-src", "--gen-opt-info")


def _arguments(line: str) -> list[str]:
    return [re.sub(r'\\(["\\])|"', lambda match: match[1] or "", word) for word in _ARGUMENT.findall(line)]


def _script_identity(text: str) -> str:
    """What a wrapper script adds to a compiler's identity: nothing if it only forwards, and never its paths."""
    lines = [line.strip() for line in text.split("\n")[1:] if line.strip() and not line.lstrip().startswith("#")]
    if len(lines) == 1 and re.fullmatch(r"""(?:exec\s+)?(?:"[^"]+"|'[^']+'|\S+)\s+"\$@\"""", lines[0]):
        return ""
    return re.sub(r"""(?<![\w$}.])/[^\s"';|&()<>]+""", "/", "\n".join(lines))


class Plan:
    """`output` is what the dry run printed. `folder` holds the build's temporary files."""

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

    def commands(self, tool: str) -> list[list[str]]:
        return [command for command in self.steps if os.path.basename(command[0]) == tool]

    @property
    def virtual_archs(self) -> list[str]:
        """The arch of each pass over the source."""
        return [command[command.index("-arch") + 1] for command in self.commands("cicc") if "-arch" in command]

    @property
    def real_archs(self) -> list[str]:
        return [word[6:] for command in self.commands("ptxas") for word in command if word.startswith("-arch=sm_")]

    @property
    def has_line_info(self) -> bool:
        return any(word in _DEBUG for command in self.commands("cicc") for word in command)

    @property
    def is_relocatable(self) -> bool:
        """Whether the code is made to be linked with other sources'."""
        return any("--device-c" in command for command in self.commands("cicc"))

    def members(self) -> list[tuple[str, str]]:
        """A fatbin's members, each as its code (`sm_90`, `compute_90`, `lto_90`) and the pass that makes it."""
        makers = {command[-1]: command for command in self.steps if "-o" in command[-2:]}
        makers.update(
            {word: c for c in self.commands("cicc") for before, word in pairwise(c) if before in ("-o", "-olto")}
        )
        members = []
        for word in self.commands("fatbinary")[-1]:
            if image := re.fullmatch(r"--image3=kind=(\w+),sm=(\w+),file=(.*)", word):
                maker = makers[image[3]]
                if "-arch" not in maker:  # ptxas: go back to the pass that wrote its input.
                    maker = next(makers[word] for word in maker[:-1] if word in makers)
                prefix = {"elf": "sm", "ptx": "compute"}.get(image[1], "lto")
                members.append((f"{prefix}_{image[2]}", maker[maker.index("-arch") + 1]))
        return members

    def program(self, name: str) -> str | None:
        """The file that nvcc's shell would run for `name`."""
        name = re.sub(r"\$(\w+)", lambda match: self.variables.get(match[1]) or self._environ.get(match[1], ""), name)
        return discovery.which(name, self.variables.get("PATH") or self._environ.get("PATH", os.defpath))

    def _device_tools(self) -> list[str]:
        here = self.variables.get("_HERE_", "")
        library = self.variables.get("NVVMIR_LIBRARY_DIR") or self._environ.get("NVVMIR_LIBRARY_DIR", "")
        programs = [self.program(name) for name in dict.fromkeys(command[0] for command in self.steps)]
        paths = [os.path.join(here, "nvcc"), os.path.join(library, "libdevice.10.bc"), *programs]
        return [path for path in paths if path and os.path.isfile(path)]  # A container's tools cannot be seen.

    def _scripts(self, programs: list[str]) -> Iterator[tuple[str, str | None]]:
        """The programs and those that their scripts name, each with its text if it is a script."""
        queue = list(dict.fromkeys(programs))
        for path in queue:
            text = discovery.script_text(path) if os.access(path, os.R_OK) else None
            yield path, text
            queue += [named for named in discovery.programs_named(text or "") if named not in queue]

    def _files_named(self, commands: list[list[str]]) -> list[str]:
        return options.files_named(word for command in commands for word in command[1:] if self._folder not in word)

    def _tool_files(self) -> list[str]:
        """The device tools, and the programs behind those that are scripts."""
        return [path for path, _ in self._scripts(self._device_tools())]

    def identity(self, digest: Callable[[str], str]) -> list[str]:
        """The tools and flags that turn preprocessed text into a binary, without any path of this machine."""
        fields = [digest(path) for path in self._tool_files()]
        fields += filter(None, (_script_identity(text) for _, text in self._scripts([self._nvcc]) if text))
        for command in self.steps:
            flags = (word for word in command[1:] if self._folder not in word and "tmpxft_" not in word)
            fields += [os.path.basename(command[0]), *flags]
        return fields + [digest(path) for path in self._files_named(self.steps)]

    def stamp(self) -> list[tuple[int, int]]:
        """Changes when a file behind `identity` does."""
        stats = map(os.stat, (self._nvcc, *self._tool_files(), *self._files_named(self.steps)))
        return [(stat.st_ino, stat.st_ctime_ns) for stat in stats]

    def footing(self) -> object | None:
        """What this plan rests on. None if a script could choose otherwise next time, or a file is too new to trust."""
        try:
            inputs = self.inputs([])
            stats = [os.stat(path) for path in (*inputs.tools, *(place.path for place in inputs.files))]
            scripted = any(_script_identity(text) for _, text in self._scripts(list(inputs.tools)) if text)
        except OSError:
            return None
        if scripted or any(stat.st_ctime > time.time() - 2 for stat in stats):
            return None
        return inputs, [(stat.st_ino, stat.st_ctime_ns) for stat in stats]

    def forced_includes(self) -> list[str]:
        pairs = (pair for command in self.preprocessing for pair in pairwise(command))
        return list(dict.fromkeys(name for flag, name in pairs if flag in ("-include", "-imacros")))

    def inputs(self, host_tools: list[str]) -> Dependencies:
        """Everything but the headers."""
        host = self.preprocessing[0][0]
        own_path = self.variables.get("PATH", "").removesuffix(self._environ.get("PATH", "")).rstrip(os.pathsep)
        names = [name for name in dict.fromkeys([host, *(command[0] for command in self.steps)]) if "/" not in name]
        programs = [self._nvcc, *self._device_tools(), *filter(None, [self.program(host)]), *host_tools]
        scripts = dict(self._scripts(programs))
        profile = os.path.join(self.variables.get("_HERE_", ""), "nvcc.profile")
        questions = [f"which:{name}:{own_path}" for name in names]
        response_files = [
            [c[0], *(w for w in c if w.startswith(("@", "-specs=", "--specs=")))] for c in self.preprocessing
        ]
        variables = {name for text in scripts.values() for name in re.findall(r"\$\{?([A-Z][A-Z0-9_]+)", text or "")}
        return Dependencies(
            files=tuple(RootedPath(None, path) for path in self._files_named([*self.steps, *response_files])),
            tools=(*scripts, *filter(os.path.isfile, [profile])),
            lookups=tuple((question, discovery.locate(question, None, self._environ)) for question in questions),
            variables=tuple(sorted(variables - {"PATH", "PWD", "TMPDIR", "JITCACHE_SECRET", "JITCACHE_REMOTE"})),
        )


# In a sweep, asking nvcc for the same plan again would be a twentieth of all the work.
_recent: deque[tuple[object, object, Plan, str]] = deque(maxlen=8)


def remember_plan(question: object, plan: Plan, version: str) -> None:
    if footing := plan.footing():
        _recent.appendleft((question, footing, plan, version))


def recall_plan(question: object) -> tuple[Plan, str] | None:
    """The plan and nvcc's version, if the same was asked a moment ago and nothing behind the answer has changed."""
    for asked, footing, plan, version in _recent.copy():
        if asked == question:
            return (plan, version) if plan.footing() == footing else None
    return None
