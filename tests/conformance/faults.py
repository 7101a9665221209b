"""Runs one check of a suite on a provider with a fault, and passes only if the check fails."""

import functools

import pytest


def caught_by(suite, check, *, hangs=False):
    """Decorates a provider's class, which takes the host. With `hangs`, the check fails by waiting."""

    def test_class(faulty):
        @functools.wraps(getattr(suite, check))
        async def fails(self, **fixtures):
            with pytest.raises((AssertionError, pytest.fail.Exception)):
                await getattr(suite, check)(self, **fixtures)

        @pytest.fixture
        def make_provider(self):
            return faulty

        members = {name: None for name in dir(suite) if name.startswith("test_")}
        members |= {check: fails, "make_provider": make_provider} | ({"patience_s": 1} if hangs else {})
        return type(faulty.__name__, (suite,), members)

    return test_class
