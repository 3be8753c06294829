"""Threads that take turns at their Python work."""

import threading
from concurrent.futures import ThreadPoolExecutor

from jitcache.core import turns


def test_one_thread_works_at_a_time_while_all_can_wait_together(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 60)
    working, most, all_waiting = [], [], threading.Barrier(4)

    def work():
        for _ in range(2):
            working.append(None)
            threading.Event().wait(0.005)
            most.append(len(working))
            working.pop()
            with turns.waiting():
                all_waiting.wait(30)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(turns.in_turn, [work] * 4))
    assert most == [1] * 8


def test_a_turn_that_is_never_given_up_is_taken_over():
    both_inside = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(turns.in_turn, [lambda: both_inside.wait(30)] * 2)) == [0, 1]
    assert not turns._turn.locked()


def test_a_thread_that_is_handed_the_turn_goes_before_one_that_waits(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 60)
    order = []
    with ThreadPoolExecutor(2) as pool:
        with turns.taken(), turns.taken():
            pool.submit(turns.in_turn, lambda: order.append("waiting"))
            urgent = turns.handed_over(lambda: order.append("urgent"))
        assert turns._turn.locked()
        pool.submit(urgent)
    assert order == ["urgent", "waiting"] and not turns._turn.locked()
