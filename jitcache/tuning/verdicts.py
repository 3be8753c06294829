"""What a tuning says about configs that cannot be used."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jitcache.cache.storage.timings import StoredTrial
from jitcache.errors import CompileError, Error, KernelError, ToolchainError, TuningError
from jitcache.tuning.space import label

# A trial's error starts with one of these.
UNCOMPILED, UNFIT, WRONG, FAULTED = "does not compile", "does not fit", "wrong result", "faulted"
STRAYED, UNAVAILABLE = "stray write", "cannot be built here"

# Why a tuning is postponed, and what to do about it.
IN_CAPTURE = "during a capture", "Call it once with such arguments before the capture."
NO_EFFECT = (
    "on this data, since the right outputs are no different from the data and a wrong config would pass",
    "A later call will try again. Warm up on real data, and check that any reference= writes into its arguments.",
)
NO_COMPILER = (
    "with no compiler, since the kernel that compares results was not shipped",
    "Install a compiler, or ship a bundle from a cache in which some kernel has been tuned.",
)
_RETUNE = "If the cause lay elsewhere, as in the call's arguments, .retune() discards what was stored."

_SHOWN_GROUPS, _SHOWN_CONFIGS = 10, 3


class Postponed(Exception):
    """A call cannot be tuned. The one argument is `IN_CAPTURE`, `NO_EFFECT` or `NO_COMPILER`."""


def of_compile(error: CompileError | ToolchainError) -> str:
    """A trial's error for a failed build, with the compiler's first complaint."""
    if isinstance(error, ToolchainError):
        return f"{UNAVAILABLE}: {str(error).partition('. ')[0]}"
    lines = [line.strip() for line in f"{error.stderr}\n{error.stdout}".splitlines()]
    return f"{UNCOMPILED}: {next((line for line in lines if re.search('error|fatal', line)), error.msg)}"


def fault(name: str, config: str, cause: Error) -> KernelError:
    """The error for a candidate that has ended the context."""
    what = f"{name} faulted with {config} while it was tuned. The next process skips that config."
    error = KernelError(f"{what} {_RETUNE} {cause}", name)
    error.code = cause.code
    return error


def overriding(name: str, macros: Sequence[str]) -> str | None:
    """A warning if the source has its own definitions of these parameters."""
    if not macros:
        return None
    return (
        f"{name}: the source defines {', '.join(macros)} itself, so the values in space do not reach the code. "
        f"Remove each such #define, or put it between #ifndef {macros[0]} and #endif."
    )


def doubt(name: str, baseline: str | None, trials: Sequence[StoredTrial]) -> str | None:
    """A warning if configs write astray, or if half of those that ran disagree with the first, labelled `baseline`."""
    if strayed := [trial for trial in trials if (trial.error or "").startswith(STRAYED)]:
        example = f"With {label(strayed[0].config)}, it made a {strayed[0].error}"
        return f"{name}: {len(strayed)} of {len(trials)} configs write where they must not, and cannot win. {example}"
    wrong = sum((trial.error or "").startswith(WRONG) for trial in trials)
    ran = wrong + sum(trial.error is None for trial in trials)
    if baseline is None or 2 * wrong < ran:
        return None
    return (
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
        UNCOMPILED: 'Each name of space is a define, unless the kernel\'s name has it as a field, as in "add<{N}>".',
        WRONG: "Check that reference= writes into the outputs that it is given, and does not return new ones.",
        FAULTED: _RETUNE,
    }
    lines += [text for kind, text in advice.items() if any((trial.error or "").startswith(kind) for trial in trials)]
    return TuningError("\n".join(lines))
