"""The API's lists come in pages."""

import base64
import json

NEXT_TOKEN = "X-Next-Token"
DEFAULT_PAGE = 100
MAX_PAGE = 1000


def token_after(at: float, name: str) -> str:
    """Leads to the items after the one with that time and id."""
    return base64.urlsafe_b64encode(json.dumps([at, name]).encode()).decode()
