"""Reads the arrays and pointers of other libraries, without importing those libraries."""
