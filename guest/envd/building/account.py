"""The account that E2B's templates all have."""

import os
import shutil

from ..accounts import group_names, user_names
from ..shells import BASH, SH

FIRST_ID = 1000


def add_account(name: str) -> None:
    """With a home, and with passwordless sudo in case the image has or gets that. An existing one is left alone."""
    users, groups = user_names(), group_names()
    if name in users.values():
        return
    uid = next(number for number in range(FIRST_ID, 1 << 16) if number not in users and number not in groups)
    gid = next((number for number, group in groups.items() if group == name), uid)
    home, shell = f"/home/{name}", BASH if os.path.exists(BASH) else SH
    _append("/etc/passwd", f"{name}:x:{uid}:{gid}::{home}:{shell}")
    if gid not in groups:
        _append("/etc/group", f"{name}:x:{gid}:")
    if os.path.exists("/etc/shadow"):
        _append("/etc/shadow", f"{name}:!:::::::")
    _append(f"/etc/sudoers.d/{name}", f"{name} ALL=(ALL:ALL) NOPASSWD: ALL")
    os.chmod(f"/etc/sudoers.d/{name}", 0o440)

    if not os.path.exists(home) and os.path.isdir("/etc/skel"):
        shutil.copytree("/etc/skel", home, symlinks=True)
    os.makedirs(home, exist_ok=True)
    os.chown(home, uid, gid)
    for folder, folders, files in os.walk(home):
        for child in folders + files:
            os.lchown(f"{folder}/{child}", uid, gid)


def _append(path: str, line: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        file.seek(0)
        unfinished = file.read()[-1:] not in (b"", b"\n")
        file.write(b"\n" * unfinished + line.encode() + b"\n")
