import importlib.util

import pytest


@pytest.fixture(autouse=True)
def _for_any_machine(framework, monkeypatch):
    framework("torch")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")


def pytest_ignore_collect(collection_path, config):
    """These files import torch."""
    return None if config.getoption("--require-frameworks") or importlib.util.find_spec("torch") else True
