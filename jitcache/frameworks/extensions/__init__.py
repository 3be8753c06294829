"""torch's C++ extensions. `jitcache.cpp_extension` is the public path, and docs/architecture.md has the steps."""
