"""Manifests, which lead from a request to its result key without running a preprocessor."""
