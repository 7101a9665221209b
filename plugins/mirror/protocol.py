"""The HTTP between mirrors. Nodes are upgraded one by one, so it may be added to but never changed. No I/O.

`PUT /v1/claims/<key>?node=<id>&numbers=<n>,<n>` asks a tracker, and gets `{"ticket": <n>, "holders": [[<id>]]}`.

`GET /v1/chunks/<key>?number=<n>&ticket=<n>&wait_ms=<n>` asks a holder. It gets 200 and the unpacked chunk, 404, or 202
if the holder is still fetching it after that long. So a peer that waits for the origin differs from a frozen one.
"""

import json
import re
from collections.abc import Sequence

from agentenv_plugins.mirror.ring import SPAN_CHUNKS
from agentenv_plugins.mirror.tracker import Claim

MAX_CLAIM_BYTES = 16 << 10
MAX_HOLDERS_ASKED = 3
_KEY, _NUMBER = "(?P<key>[0-9a-f]{64})", "[0-9]{1,18}"
CLAIM = re.compile(
    rf"PUT /v1/claims/{_KEY}\?node=(?P<node>[\w.-]{{1,64}})"
    rf"&numbers=(?P<numbers>{_NUMBER}(?:,{_NUMBER}){{0,{SPAN_CHUNKS - 1}}})(?:&.*)?"
)
CHUNK = re.compile(
    rf"GET /v1/chunks/{_KEY}\?number=(?P<number>{_NUMBER})&ticket=(?P<ticket>{_NUMBER})"
    rf"&wait_ms=(?P<wait_ms>{_NUMBER})(?:&.*)?"
)


def claim_path(key: str, numbers: Sequence[int], node_id: str) -> str:
    return f"/v1/claims/{key}?node={node_id}&numbers={','.join(map(str, numbers))}"


def chunk_path(key: str, number: int, ticket: int, wait_s: float) -> str:
    return f"/v1/chunks/{key}?number={number}&ticket={ticket}&wait_ms={round(wait_s * 1000)}"


def encode_claim(claim: Claim) -> bytes:
    return json.dumps(claim._asdict()).encode()


def decode_claim(body: bytes, chunk_count: int) -> Claim:
    """Raises ValueError."""
    try:
        fields = json.loads(body)
    except RecursionError:
        fields = None
    match fields:
        case {"ticket": int(ticket), "holders": list(holders)} if (
            re.fullmatch(_NUMBER, str(ticket))
            and len(holders) == chunk_count
            and all(isinstance(ids, list) and all(isinstance(each, str) for each in ids) for ids in holders)
        ):
            return Claim(ticket, [ids[:MAX_HOLDERS_ASKED] for ids in holders])
    raise ValueError("its answer is malformed")
