"""Finds blocking calls on the event loop by the thread that makes them, not by how long they take."""

import threading


def is_on_the_loop():
    """Async tests run their event loop in the main thread."""
    return threading.current_thread() is threading.main_thread()


def calls_on_the_loop(monkeypatch, owner, name):
    """A list that gets, for each later call of `owner.name`, whether the event loop's thread made it."""
    real, calls = getattr(owner, name), []

    def recording(*arguments, **options):
        calls.append(is_on_the_loop())
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, recording)
    return calls
