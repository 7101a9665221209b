"""Pseudo-terminals."""

import fcntl
import struct
import termios
from dataclasses import dataclass

from .errors import InvalidRequest

MAX_CELLS = 0xFFFF
# More than the kernel holds between a terminal's two ends.
CAPACITY_BYTES = 128 * 1024

_IUTF8 = 0o40000  # From <asm-generic/termbits.h>.


@dataclass(frozen=True, slots=True)
class TerminalSize:
    rows: int
    columns: int

    def __post_init__(self) -> None:
        if not (0 <= self.rows <= MAX_CELLS and 0 <= self.columns <= MAX_CELLS):
            raise InvalidRequest(f"a terminal has 0 to {MAX_CELLS} rows and columns")


def set_up(fd: int, size: TerminalSize) -> None:
    attributes = termios.tcgetattr(fd)
    attributes[0] |= _IUTF8  # Backspace then erases a character, not a byte.
    termios.tcsetattr(fd, termios.TCSANOW, attributes)
    resize(fd, size)


def resize(fd: int, size: TerminalSize) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", size.rows, size.columns, 0, 0))


def take_control() -> None:
    """In a new session's leader: make standard input the controlling terminal, which ^C and jobs need."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
