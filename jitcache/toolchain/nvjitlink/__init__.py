"""Linking relocatable device code with nvJitLink."""
