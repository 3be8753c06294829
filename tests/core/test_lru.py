import os
import threading

from jitcache.core.lru import LruCache


def test_the_least_recently_used_item_goes_first():
    cache = LruCache(2)
    assert [cache.put(key, key.upper()) for key in "ab"] == ["A", "B"]
    assert cache.get("a") == "A"
    cache.put("c", "C")
    assert cache.items() == [("c", "C"), ("a", "A")] and cache.get("b") is None


def test_sizes_are_counted_once_and_given_back():
    cache = LruCache(10, max_bytes=10)
    for _ in range(3):
        cache.put("a", 1, 6)
    cache.put("b", 2, 4)
    assert len(cache) == 2
    cache.put("c", 3, 1)
    assert dict(cache.items()) == {"b": 2, "c": 3}
    cache.discard("b")
    cache.put("d", 4, 9)
    assert dict(cache.items()) == {"c": 3, "d": 4}
    cache.put("too large", 5, 11)
    assert len(cache) == 0


def test_a_forked_child_can_write_though_another_thread_was_writing():
    kept, dropped = LruCache(4), LruCache(4, clear_on_fork=True)
    kept.put("a", 1), dropped.put("a", 1)
    inside, release = threading.Event(), threading.Event()

    class SlowKey:
        def __hash__(self):
            inside.set()
            release.wait()
            return 0

    writer = threading.Thread(target=kept.put, args=(SlowKey(), 0))
    writer.start()
    inside.wait()
    if (pid := os.fork()) == 0:
        done = threading.Timer(10, os._exit, [2])
        done.start()
        kept.put("b", 2)
        os._exit(0 if (kept.get("a"), kept.get("b"), dropped.get("a")) == (1, 2, None) else 1)
    release.set()
    writer.join()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0 and dropped.get("a") == 1
