"""Stopping nvcc after its front end.

`-fdevice-syntax-only` stops too early: it accepts a kernel that calls a host function. The front end looks for such
errors last, and has written its files by then. So the text gets one on purpose, which is taken out of the messages.
"""

from __future__ import annotations

import re

from jitcache.toolchain.process import ProcessResult

NAME = "jitcache_stop"
#: Both functions are static, since the first external name goes into a module's internal symbols.
ENDING = f"""
# 1 "{NAME}"
static int {NAME}_here() {{ return 0; }}
static __attribute__((global)) void {NAME}(int* x) {{ *x = {NAME}_here(); }}
""".encode()

_OURS = re.compile(rf"(?m)^{NAME}\(\d+\): (error)?.*\n(?:[ \t].*\n)*\n?")
_SUMMARY = re.compile(r"(?m)^(\d+) errors? (detected in .*\n?)")


def without_ending(result: ProcessResult) -> ProcessResult:
    """The result that the front end would have given without `ENDING`. It is unchanged if that is not known."""
    ours, summary = _OURS.findall(result.stderr).count("error"), _SUMMARY.search(result.stderr)
    if not (ours and summary) or "\nCompilation terminated" in result.stderr:
        return result
    left = int(summary[1]) - ours
    line = f"{left} error{'s' * (left > 1)} {summary[2]}" if left else ""
    stderr = _OURS.sub("", result.stderr.replace(summary[0], line))
    return result._replace(status=result.status if left else 0, stderr=stderr)
