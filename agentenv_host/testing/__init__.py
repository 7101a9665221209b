"""Conformance suites: one class of pytest tests for each kind of provider. They need the extra `testing`.

Subclass one under a name that starts with Test, and give it the fixture `make_provider`.
"""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{module}" for module in ("provider", "density", "images", "network", "proxy", "storage", "vmm"))
)
