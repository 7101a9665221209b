"""Tars, written member by member. Keywords are fields of TarInfo."""

import io
import tarfile


def member(name, content=b"", **fields):
    header = tarfile.TarInfo(name)
    header.size = len(content)
    for field, value in fields.items():
        setattr(header, field, value)
    return header, content


def directory(name, **fields):
    return member(name, type=tarfile.DIRTYPE, **{"mode": 0o755} | fields)


def symlink(name, target, **fields):
    return member(name, type=tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target):
    return member(name, type=tarfile.LNKTYPE, linkname=target)


def xattrs(values):
    """For the field `pax_headers`."""
    return {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in values.items()}


def tar(*members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for header, content in members:
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()
