"""Conformance suites: each is a class of pytest tests for one kind of provider. They need the extra `testing`.

Subclass one under a name that starts with Test, and give it the fixture `make_provider`.
"""

import pytest

_SUITES = "provider", "cluster", "density", "images", "network", "proxy", "storage", "store", "vmm"

pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in _SUITES))
