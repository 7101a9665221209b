"""An image with a small pytest suite, for tests and benchmarks of lazy loading."""

from tests.images import stock
from tests.scenarios.shell import run

SUITE = """
import decimal, json, sqlite3, pytest

@pytest.mark.parametrize("value", [1, "é", [None]])
def test_json(value):
    assert json.loads(json.dumps(value)) == value

def test_sqlite():
    assert sqlite3.connect(":memory:").execute("SELECT 6 * 7").fetchone() == (42,)

def test_decimal():
    assert decimal.Decimal("0.1") * 3 == decimal.Decimal("0.3")
"""


def build(content_bytes):
    """As `stock.large` returns it."""
    image, *counts = stock.large(content_bytes)
    environment = [f"PYTHONPATH={stock.PACKAGES}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
    return image.plus(Env=environment, WorkingDir="/work"), *counts


def run_suite(sandbox):
    assert "5 passed" in run(sandbox, "python3 -m pytest")


def push_as_lazy(host, name, lazy_name):
    """Adds the suite, and runs it once, so that the pushed image has its bytecode."""
    with host.create(f"{host.registry}/{name}") as sandbox:
        sandbox.files.write("/work/test_suite.py", SUITE)
        run_suite(sandbox)
        host.agentenv("template", "push", sandbox.create_snapshot().snapshot_id, f"{host.registry}/{lazy_name}")
