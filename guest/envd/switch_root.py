"""Moves envd from the initramfs into a mounted image, even an empty one, as `switch_root` does. It blocks."""

import os
import shutil
import stat

from . import mounts

_CARRIED = ("/dev", "/run", "/sys", "/proc", "/.agentenv")


def switch_root(root: str) -> None:
    """The image's symlinks would be resolved in the initramfs, so none is followed before the switch."""
    for folder in _CARRIED:
        _make_mount_point(root + folder)
    if not os.path.lexists(f"{root}/tmp"):
        os.mkdir(f"{root}/tmp")
        os.chmod(f"{root}/tmp", 0o1777)
    # Images are made for containers, where /run persists, and leave folders there for their daemons.
    _copy_tree(f"{root}/run", "/run")
    for folder in _CARRIED:
        mounts.mount(folder, root + folder, mounts.MOVE)
    os.chdir(root)
    mounts.mount(".", "/", mounts.MOVE)
    os.chroot(".")
    os.chdir("/")


def _make_mount_point(path: str) -> None:
    """Anything but a real directory is replaced."""
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            return
        os.unlink(path)
    except FileNotFoundError:
        pass
    os.mkdir(path)


def _copy_tree(source: str, target: str) -> None:
    """Into a folder that exists, with owners, modes and times. `shutil` keeps neither owners nor special files."""
    entries = [("", os.lstat(source))]
    for name, status in entries:
        if stat.S_ISDIR(status.st_mode):
            if name:
                os.mkdir(target + name)
            entries += [(f"{name}/{each}", os.lstat(f"{source}{name}/{each}")) for each in os.listdir(source + name)]
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copyfile(source + name, target + name, follow_symlinks=False)
        else:
            os.mknod(target + name, status.st_mode, status.st_rdev)
    for name, status in entries:
        os.lchown(target + name, status.st_uid, status.st_gid)
        if not stat.S_ISLNK(status.st_mode):
            os.chmod(target + name, stat.S_IMODE(status.st_mode))
        os.utime(target + name, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
