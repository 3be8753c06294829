"""Checks a call's arguments against the kernel's signature, and launches the kernel."""
