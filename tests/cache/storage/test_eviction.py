import os
import threading
import time

import pytest
from support import ARCH, build_elsewhere, files_in, store, write

from jitcache import CacheWarning, build
from jitcache.cache.storage import eviction, format
from jitcache.cache.storage.disk import DiskStore


def key(number):
    return format.make_key([str(number)])


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def test_the_limit_holds_for_all_files_and_the_hot_kernel_stays(cache, monkeypatch):
    monkeypatch.setenv("JITCACHE_MAX_SIZE", "60kB")
    for value in range(1, 25):
        build(store(value), arch=ARCH, backend="nvrtc")
        time.sleep(0.02)
        build(store(1), arch=ARCH, backend="nvrtc")
        assert size_of(cache) <= 60_000
    assert [build_elsewhere(store(value), backend="nvrtc").origin for value in (1, 24, 2)] == [
        "disk",
        "disk",
        "compiled",
    ]


def test_least_recently_used_goes_first_and_strangers_stay(tmp_path):
    disk = DiskStore(str(tmp_path), max_size=10_000)
    strangers = [
        write(path, "x" * 20_000)
        for path in (tmp_path / f"{key(0)}.cubin", f"{disk.base}/entries/{key(0)[:2]}/notes.txt")
    ]
    for number in range(9):
        disk.put("entries", key(number), bytes(1000))
        os.utime(disk.path("entries", key(number)), (number, number))
    assert disk.get("entries", key(0))
    disk.put("entries", key(9), bytes(1000))
    assert [number for number in range(10) if not disk.read("entries", key(number))] == [1, 2]
    assert all(path.exists() for path in strangers)


def test_the_file_count_is_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "MAX_FILES", 20)
    disk = DiskStore(str(tmp_path), max_size=1 << 30)
    for number in range(100):
        disk.put("manifests", key(number), b"x")
        assert len(list(eviction.scan(disk.base))) <= 20


def test_writes_rarely_scan_even_when_the_cache_is_full(tmp_path, monkeypatch):
    scans, real = [], eviction.scan
    monkeypatch.setattr(eviction, "scan", lambda base: (scans.append(base), real(base))[1])
    disk = DiskStore(str(tmp_path), max_size=500_000)
    for number in range(1000):
        disk.put("entries", key(number), bytes(959))
    assert 1 < len(scans) <= 12 and size_of(tmp_path) <= 500_000


def test_a_count_that_drifted_is_put_right(tmp_path, monkeypatch):
    monkeypatch.setattr(eviction, "_MIN_WRITES_BETWEEN_SCANS", 5)
    disk = DiskStore(str(tmp_path), max_size=10_000)
    disk.put("entries", key(0), b"x")
    for number in range(1, 50):  # As if copied in from another cache.
        write(disk.path("entries", key(number)), bytes(1000))
    for number in range(50, 57):
        disk.put("entries", key(number), b"x")
    assert size_of(tmp_path) <= 10_000


def test_a_binary_larger_than_the_cache_is_built_and_not_kept(cache, monkeypatch):
    monkeypatch.setenv("JITCACHE_MAX_SIZE", "2kB")
    with pytest.warns(CacheWarning, match="Raise JITCACHE_MAX_SIZE"):
        assert build(store(1), arch=ARCH).image
    assert size_of(cache) <= 2000


def test_readers_beside_eviction_see_a_whole_record_or_none(tmp_path):
    disk, done, seen = DiskStore(str(tmp_path), max_size=50_000), threading.Event(), set()

    def read():
        while not done.is_set():
            for number in range(20):
                seen.add(disk.get("entries", key(number)) in (None, bytes([number]) * 9000))

    reader = threading.Thread(target=read)
    reader.start()
    for number in range(400):
        disk.put("entries", key(number % 20), bytes([number % 20]) * 9000)
    done.set()
    reader.join()
    assert seen == {True}
