"""Marking the part of a program that a profiler records."""

from __future__ import annotations

from jitcache.runtime.cuda import api
from jitcache.runtime.cuda.device import current_context


def start_profiler() -> None:
    """Tell an attached profiler to start recording the current context. Raises `Error` if the driver refuses."""
    current_context()
    api.call("cuProfilerStart")


def stop_profiler() -> None:
    """Tell an attached profiler to stop recording the current context. Raises `Error` if the driver refuses."""
    current_context()
    api.call("cuProfilerStop")


def initialize_profiler(config_file: str, output_file: str, output_mode: int) -> None:
    """Do nothing, as in CUDA 11 and later. `config_file`, `output_file` and `output_mode` are ignored.

    Nsight takes its settings from its command line.
    """
