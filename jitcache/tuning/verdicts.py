"""The errors of failed trials, and the tuner's warnings and error messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from jitcache.cache.storage.timings import StoredTrial
from jitcache.errors import ArgumentError, CacheMissError, CompileError, Error, KernelError, ToolchainError, TuningError
from jitcache.tuning.space import label

# A trial's error starts with one of these.
UNCOMPILED, UNFIT, WRONG, FAULTED = "does not compile", "does not fit", "wrong result", "faulted"
STRAYED, UNAVAILABLE = "stray write", "cannot be built here"

#: The suffix of a mismatch that shows only in the second run, for which the outputs start with other values.
WHEN_DISTURBED = ", when the outputs that were right already start with other values"

# Why a tuning or a check is postponed, and what to do about it.
_BEFORE_CAPTURE = "Call it once with such arguments before the capture."
IN_CAPTURE = "during a capture", _BEFORE_CAPTURE
NO_EFFECT = (
    "on this data, since the right outputs are zeros or the same as the data, and a wrong config would pass",
    "A later call will try again. Warm up on real data, and check that any reference= writes into its arguments.",
)
NEW_IN_CAPTURE = "for new shapes or integers during a capture", f"{_BEFORE_CAPTURE} Use real data, not zeros."
NEW_ON_MADE_UP = "for new shapes or integers on the data that is made up for a trace", "Make an eager call first."
_RETUNE = "If the cause lay elsewhere, as in the call's arguments, .retune() discards what was stored."

_SHOWN_GROUPS, _SHOWN_CONFIGS = 10, 3


class Postponed(Exception):
    """A call cannot be tuned. The one argument is `IN_CAPTURE` or `NO_EFFECT`."""


def of_refusal(error: Error) -> str:
    """The error of a trial whose launch was refused."""
    is_overrun = isinstance(error, ArgumentError) and error._is_overrun
    return f"{STRAYED}: {str(error).splitlines()[0]}" if is_overrun else f"{UNFIT}: {error}"


def kind_of(error: str | None) -> str:
    """The words before the colon in a trial's error, such as `WRONG`. It is "" if there is no error."""
    return (error or "").partition(":")[0]


def trials_with(trials: Iterable[StoredTrial], *kinds: str) -> list[StoredTrial]:
    """The trials whose errors are of these kinds."""
    return [trial for trial in trials if kind_of(trial.error) in kinds]


def of_compile(error: CompileError | ToolchainError | CacheMissError) -> str:
    """A trial's error for a failed build, with the compiler's first error line."""
    if isinstance(error, (ToolchainError, CacheMissError)):
        return f"{UNAVAILABLE}: {str(error).partition('. ')[0]}"
    lines = [line.strip() for line in f"{error.stderr}\n{error.stdout}".splitlines()]
    return f"{UNCOMPILED}: {next((line for line in lines if re.search('error|fatal', line)), error.msg)}"


def fault(name: str, config: str, cause: Error) -> KernelError:
    """The error for a candidate that has ended the context."""
    what = f"{name} faulted with {config} while it was tuned or checked. The next process skips that config."
    error = KernelError(f"{what} {_RETUNE} {cause}", name)
    error.code = cause.code
    return error


def postponed(name: str, reason: tuple[str, str]) -> str:
    """The warning that a call gets no tuned config."""
    return f"{name} cannot be tuned {reason[0]}. It launches the first config that fits. {reason[1]}"


def unchecked_capture(name: str) -> TuningError:
    return TuningError(
        f"no config of {name} has been checked against reference= for these shapes and integers, and that cannot be "
        "done during a capture. Call it once with the same shapes and integers before the capture."
    )


def depends_on_old_outputs(error: str | None) -> bool:
    """Whether a config was right for a call's data, but wrong when the outputs started with other values."""
    return bool(error and error.endswith(WHEN_DISTURBED))


def all_skip(name: str) -> str:
    return (
        f"{name}: every config skips or adds to some outputs that reference= overwrites. They agree only because of "
        "what those outputs held, such as zeros. If that is intended, have reference= do the same."
    )


def without_effect(name: str, parameter: str) -> str:
    return (
        f"{name}: the source has a variable named {parameter}, so that parameter is not a macro, and launch= makes no "
        "use of it either. To tune the variable, give the parameter another name and assign that to it."
    )


def disagreement(name: str, first: str, other: str) -> str:
    return (
        f"{name}: for some shapes and integers, {other} disagrees with the first config, {first}. The first is "
        "launched for those, but may be the wrong one. See .trials, and pass reference=."
    )


def warnings_about(name: str, baseline: str | None, trials: Sequence[StoredTrial]) -> Iterator[str]:
    """Warn if configs make stray writes, or if at least half of those that ran disagree with `baseline`."""
    if strayed := trials_with(trials, STRAYED):
        example = f"With {label(strayed[0].config)}, there is a {strayed[0].error}"
        yield f"{name}: {len(strayed)} of {len(trials)} configs write where they must not, and cannot win. {example}"
    wrong = len(trials_with(trials, WRONG))
    ran = wrong + sum(trial.error is None for trial in trials)
    if baseline is not None and 2 * wrong >= ran:
        yield (
            f"{name}: {wrong} of {ran} configs disagree with the first, {baseline}, so the first may be the wrong one. "
            "Only those that agree with it could win. See .trials, and pass reference=, or wider rtol= and atol=."
        )


def nothing_works(name: str, trials: Sequence[StoredTrial]) -> TuningError:
    """The error that groups the trials by their reasons. Reasons that differ only in their numbers count as one."""
    if not trials:
        return TuningError(f"{name} cannot be tuned, since where= allows none of its configs")
    groups: dict[str, list[StoredTrial]] = {}
    for trial in trials:
        groups.setdefault(re.sub(r"-?\d[\w.+-]*|nan|inf", "", trial.error or ""), []).append(trial)
    lines = [f"none of the {len(trials)} configs of {name} works:"]
    for group in sorted(groups.values(), key=len, reverse=True)[:_SHOWN_GROUPS]:
        examples = "; ".join(label(trial.config) for trial in group[:_SHOWN_CONFIGS])
        lines += [f"  {len(group)} like this: {group[0].error}", f"    as with {examples}"]
    if len(groups) > _SHOWN_GROUPS:
        lines.append(f"  and {len(groups) - _SHOWN_GROUPS} more reasons")
    advice = {
        UNCOMPILED: (
            'Each name of space is a define, unless the kernel\'s name has it as a field, as in "add<{N}>". '
            "Rename a constant or a template's parameter that has the same name."
        ),
        WRONG: "Check that reference= writes into the outputs that it is given, and does not return new ones.",
        FAULTED: _RETUNE,
    }
    lines += [text for kind, text in advice.items() if trials_with(trials, kind)]
    return TuningError("\n".join(lines))
