import os

import pytest
from support import SAXPY

from jitcache import UsageError, build
from jitcache.core import config


@pytest.mark.parametrize(
    ("text", "size"), [("500MB", 500 * 10**6), ("5GiB", 5 << 30), ("2g", 2 * 10**9), (" 1.5 kb", 1500), ("77", 77)]
)
def test_sizes(text, size):
    assert config.parse_size(text) == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_SIZE", "-1"),
        ("MAX_SIZE", "0"),
        ("DISABLE_CACHE", "maybe"),
        ("BACKEND", "gcc"),
        ("CHECK", "x"),
        ("LOG", "loud"),
        ("ARCH", "x"),
        ("DEFAULT_NVCC_FLAGS", "'"),
        ("REMOTE", "host"),
        ("REQUIRE_HIT", "2"),
    ],
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"JITCACHE_{name}", value)
    with pytest.raises(UsageError, match=f"JITCACHE_{name}"):
        build(SAXPY)


def test_the_settings_hold_the_whole_environment_and_follow_it(monkeypatch):
    monkeypatch.setitem(os.environb, b"ODD_\xff", b"caf\xc3\xa9=\xfe\n")
    monkeypatch.setenv("EMPTY", "")
    before = config.settings()
    assert before.environ == dict(os.environ) and config.settings() is before
    monkeypatch.setenv("JITCACHE_MAX_SIZE", "1kB")
    assert (before.max_size, config.settings().max_size) == (config.DEFAULT_MAX_SIZE, 1000)


def test_no_message_or_repr_shows_a_password(monkeypatch):
    monkeypatch.setenv("JITCACHE_SECRET", "hunter2")
    assert "hunter2" not in repr(config.settings())
    monkeypatch.setenv("JITCACHE_REMOTE", "user:hunter2@host")
    with pytest.raises(UsageError, match=r"^JITCACHE_REMOTE is not valid: write a URL") as caught:
        config.settings()
    assert "hunter2" not in str(caught.value)
