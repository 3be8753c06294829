"""Launches in torch's graphs. The folder is not called `torch`, so that no import here is ambiguous."""
