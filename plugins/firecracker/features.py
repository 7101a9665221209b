"""What each Firecracker release can do, from its changelog. No I/O."""

from collections.abc import Set
from dataclasses import dataclass

OLDEST = (1, 12, 0)
SAVES_XSS = (1, 16, 1)
"""Before it a restore zeroes the register IA32_XSS, and a guest that had set it faults. The changelog omits this."""


def guests_use_xss(host_kernel: tuple[int, int], host_flags: Set[str]) -> bool:
    """They do if they are offered CET, which KVM does from Linux 6.18."""
    return host_kernel >= (6, 18) and not host_flags.isdisjoint({"user_shstk", "ibt"})


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Features:
    version: tuple[int, ...]

    @property
    def free_page_reporting(self) -> bool:
        return self.version >= (1, 14)

    @property
    def dirty_tracking_key(self) -> str:
        """The name of the dirty page tracking field in a snapshot load request."""
        return "track_dirty_pages" if self.version >= (1, 13) else "enable_diff_snapshots"

    @property
    def patches_memory(self) -> bool:
        """Only the series on which the VMM's suite has compared a patched guest's memory."""
        return self.version[:2] in ((1, 12), (1, 16))

    def diffs_are_sound(self, memory_mib: int) -> bool:
        """Before 1.14.2 a diff misplaces the pages of a guest with more than 3 GiB."""
        return memory_mib <= 3072 or self.version >= (1, 14, 2)
