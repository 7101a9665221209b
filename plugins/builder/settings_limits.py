"""How much of an image's settings a template keeps. They are copied into the record of each sandbox. No I/O."""

from collections.abc import Callable

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.manifest import ImageSettings

MAX_LABEL_BYTES = 64 << 10
MAX_OTHER_BYTES = 1 << 20
_BYTES_PER_LABEL = len('"":"",')


def within_limits(settings: ImageSettings, warn: Callable[[str], None]) -> ImageSettings:
    """Some builders put whole inventories in labels. No program sees those, so the largest are left out."""
    if len(settings.model_dump_json(exclude={"labels"}).encode()) > MAX_OTHER_BYTES:
        raise InvalidError(f"the image's commands, triggers, ports and volumes take over {MAX_OTHER_BYTES >> 20} MiB")
    sizes = {name: len((name + text).encode()) + _BYTES_PER_LABEL for name, text in settings.labels.items()}
    total_bytes, left_out = 0, set[str]()
    for name in sorted(sizes, key=lambda name: (sizes[name], name)):
        if (total_bytes := total_bytes + sizes[name]) > MAX_LABEL_BYTES:
            left_out.add(name)
    if left_out:
        example = f"{len(left_out)} of them, such as {min(left_out)[:100]!r}"
        warn(f"The labels take over {MAX_LABEL_BYTES >> 10} KiB, so the largest are left out: {example}")
    return settings.model_copy(update={"labels": {n: text for n, text in settings.labels.items() if n not in left_out}})
