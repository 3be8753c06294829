"""What a tuning says about configs that cannot be used."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jitcache.cache.storage.timings import StoredTrial
from jitcache.errors import CompileError, Error, LaunchError, TuningError
from jitcache.tuning.space import label

# A trial's error starts with one of these.
UNCOMPILED, UNFIT, WRONG, FAULTED = "does not compile", "does not fit", "wrong result", "faulted"

_SHOWN_GROUPS, _SHOWN_CONFIGS = 10, 3


def of_compile(error: CompileError) -> str:
    """A trial's error for a failed build, with the compiler's first complaint."""
    lines = [line.strip() for line in f"{error.stderr}\n{error.stdout}".splitlines()]
    return f"{UNCOMPILED}: {next((line for line in lines if re.search('error|fatal', line)), error.msg)}"


def fault(name: str, config: str, cause: Error) -> LaunchError:
    """The error for a candidate that has ended the context."""
    error = LaunchError(f"{name} faulted with {config} while it was tuned. The next process skips that config. {cause}")
    error.code = cause.code
    return error


def doubt(name: str, baseline: str | None, trials: Sequence[StoredTrial]) -> str | None:
    """A warning if most of the configs that ran disagree with the first of them, whose label is `baseline`."""
    wrong = sum((trial.error or "").startswith(WRONG) for trial in trials)
    ran = wrong + sum(trial.error is None for trial in trials)
    if baseline is None or 2 * wrong <= ran:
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
    if any((trial.error or "").startswith(WRONG) for trial in trials):
        lines.append("Check that reference= writes into the outputs that it is given, and does not return new ones.")
    return TuningError("\n".join(lines))
