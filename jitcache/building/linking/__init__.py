"""`link`: several binaries into one cubin."""
