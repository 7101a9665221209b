"""Runs on a host, and prints the status of all that is below some folders, on their own file systems."""

import json
import os
import stat
import sys
from contextlib import suppress


def below(folder, device):
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        with suppress(FileNotFoundError):  # it has just been deleted
            status = os.lstat(path)
            if status.st_dev == device:
                yield path, [status.st_mode, status.st_size, status.st_blocks * 512]
                if stat.S_ISDIR(status.st_mode):
                    yield from below(path, device)


print(json.dumps(dict(entry for top in sys.argv[1:] for entry in below(top, os.stat(top).st_dev))))
