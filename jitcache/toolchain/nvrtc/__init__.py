"""The NVRTC backend, with a module for each stage of a build."""
