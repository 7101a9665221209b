"""`python -m envd`."""

import sys

# asyncio loads TLS support if it can find it, and every guest would pay for that in memory and boot time.
sys.modules["ssl"] = None  # type: ignore[assignment]

from .daemon import main  # noqa: E402

main()
