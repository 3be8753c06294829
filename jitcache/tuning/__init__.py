"""`autotune`: choosing the fastest config of a kernel that gives the right result."""
