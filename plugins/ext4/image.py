"""An open ext4 image as a tree of inodes: typed bindings of native/ext4_image.h."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from agentenv_plugins.ext4._ext4 import ffi, lib
from agentenv_plugins.ext4.tar_stream import Metadata

PATH_MAX = 4096
_NAMESPACED = re.compile(rb"(user|trusted|security)\..", re.DOTALL)
"""Linux cannot hold other attributes, such as those of a tar made on macOS. Docker leaves them out too."""
_ACLS, _ACL_HEADER = (b"system.posix_acl_access", b"system.posix_acl_default"), b"\2\0\0\0"


class Node(NamedTuple):
    inode: int
    type: int  # an S_IF constant

    @property
    def is_directory(self) -> bool:
        return self.type == stat.S_IFDIR


ROOT = Node(2, stat.S_IFDIR)


class Ext4Error(Exception):
    """Not an OSError, so that it cannot be mistaken for a failure of the stream being copied."""

    def __init__(self, code: int) -> None:
        super().__init__(os.fsdecode(ffi.string(lib.ext4_strerror(code))))
        self.code = code


@contextmanager
def open_image(fd: int) -> Iterator["Ext4Image"]:
    handle = ffi.new("struct ext4_image **")
    _check(lib.ext4_open(fd, handle))
    try:
        yield Ext4Image(handle[0])
    finally:
        code = lib.ext4_close(handle[0])
    _check(code)


class Ext4Image:
    """The `new_` methods make a node without a name, which `link` must then put in the same parent."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        # libext2fs looks a name up by scanning its directory, so each directory is read once and remembered.
        self._listings: dict[Node, dict[bytes, Node]] = {}
        self.touched: set[tuple[Node, bytes]] = set()
        """For the caller to note, by directory and name, what it has made or passed through."""
        self._visited: dict[bytes, Node] | None = {}
        self._visitor = ffi.callback("ext4_visitor", self._visit)

    def lookup(self, directory: Node, name: bytes) -> Node | None:
        return self._listing(directory).get(name)

    def names(self, directory: Node) -> list[bytes]:
        return list(self._listing(directory))

    def read_symlink(self, symlink: Node) -> bytes:
        target = ffi.new("char[]", PATH_MAX)
        _check(lib.ext4_read_symlink(self._handle, symlink.inode, target, PATH_MAX))
        return os.fsencode(ffi.string(target))

    def new_directory(self, parent: Node) -> Node:
        return self._new(stat.S_IFDIR, lib.ext4_new_directory, parent)

    def new_symlink(self, parent: Node, target: bytes) -> Node:
        return self._new(stat.S_IFLNK, lib.ext4_new_symlink, parent, target)

    def new_special(self, parent: Node, file_type: int, major: int, minor: int) -> Node:
        return self._new(file_type, lib.ext4_new_special, parent, file_type, major, minor)

    def new_file(self, parent: Node, size_bytes: int, chunks: Iterable[bytes]) -> Node:
        """Chunks that hold only zeros become holes."""
        file = self._new(stat.S_IFREG, lib.ext4_new_file, parent, size_bytes)
        offset = 0
        for chunk in chunks:
            if chunk != bytes(len(chunk)):
                self.write(file, offset, chunk)
            offset += len(chunk)
        return file

    def write(self, file: Node, offset: int, data: bytes) -> None:
        """The file grows if need be."""
        _check(lib.ext4_write(self._handle, file.inode, offset, data, len(data)))

    def link(self, parent: Node, name: bytes, node: Node) -> None:
        listing = self._listing(parent)
        if name in listing:
            raise Ext4Error(errno.EEXIST)
        _check(lib.ext4_link(self._handle, parent.inode, name, node.inode))
        listing[name] = node

    def remove(self, parent: Node, name: bytes) -> None:
        """Remove a name and everything under it. Not recursive, as the tree may be of any depth."""
        doomed = [(parent, name, self._listing(parent)[name])]
        for _, _, node in doomed:
            if node.is_directory:
                doomed.extend((node, *child) for child in self._listing(node).items())
        for directory, child_name, node in reversed(doomed):
            _check(lib.ext4_unlink(self._handle, directory.inode, child_name, node.inode))
            del self._listings[directory][child_name]
            self._listings.pop(node, None)

    def set_metadata(self, node: Node, metadata: Metadata) -> None:
        mtime = divmod(metadata.mtime_ns, 10**9)
        permissions = 0o777 if node.type == stat.S_IFLNK else metadata.permissions  # Linux makes no other links
        values = (permissions, metadata.uid, metadata.gid, *mtime)
        _check(lib.ext4_set_attributes(self._handle, node.inode, ffi.new("struct ext4_attributes *", values)))
        for name, value in metadata.xattrs.items():
            if _NAMESPACED.match(name) or (name in _ACLS and len(value) > len(_ACL_HEADER)):
                _check(lib.ext4_set_xattr(self._handle, node.inode, name, value, len(value)))
            elif name in _ACLS and value not in (b"", _ACL_HEADER):  # those mean no ACL; libext2fs would report ENOMEM
                raise Ext4Error(errno.EINVAL)

    def change_metadata(self, node: Node, metadata: Metadata) -> None:
        """Its owner and permissions. The time is taken as that of the change."""
        values = (metadata.permissions, metadata.uid, metadata.gid, *divmod(metadata.mtime_ns, 10**9))
        _check(lib.ext4_change_attributes(self._handle, node.inode, ffi.new("struct ext4_attributes *", values)))

    def clear_xattrs(self, node: Node) -> None:
        _check(lib.ext4_clear_xattrs(self._handle, node.inode))

    def _new(self, file_type: int, function: Any, parent: Node, *arguments: int | bytes) -> Node:
        inode = ffi.new("uint32_t *")
        _check(function(self._handle, parent.inode, *arguments, inode))
        return Node(inode[0], file_type)

    def _listing(self, directory: Node) -> dict[bytes, Node]:
        if directory not in self._listings:
            self._visited = {}
            _check(lib.ext4_list(self._handle, directory.inode, self._visitor))
            if self._visited is None:
                raise MemoryError
            self._listings[directory] = self._visited
        return self._listings[directory]

    def _visit(self, name: Any, name_length: int, inode: int, file_type: int) -> None:
        try:
            if self._visited is not None:
                self._visited[ffi.buffer(name, name_length)[:]] = Node(inode, file_type)
        except MemoryError:  # cffi would print it and go on, and the listing would lack a name
            self._visited = None


def _check(code: int) -> None:
    if code == errno.ENOMEM:
        raise MemoryError
    if code:
        raise Ext4Error(code)
