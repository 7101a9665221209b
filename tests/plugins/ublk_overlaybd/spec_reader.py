"""A reader of LSMT layers that shares no code with ours, written from overlaybd's format_spec.md."""

MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("65 7E 63 D2 94 44 08 4C A2 D2 C8 EC 4F CF AE 8A")


def _number(data, offset, size):
    return int.from_bytes(data[offset : offset + size], "little")


def read_stack(paths):
    """The whole disk, lowest layer first."""
    disk = bytearray()
    for path in paths:
        blob = path.read_bytes()
        header, trailer = blob[:4096], blob[-4096:]
        assert header[:24] == trailer[:24] == MAGIC
        assert _number(trailer, 24, 4) == 390
        assert (_number(header, 28, 4), _number(trailer, 28, 4)) == (0b111, 0b110)  # is_header, data, sealed
        assert trailer[56:93] == path.stem.encode() + b"\0"
        assert trailer[132:134] == b"\1\1"
        index_offset, entries, virtual_size = (_number(trailer, offset, 8) for offset in (32, 40, 48))
        disk += bytes(virtual_size - len(disk))

        covered = 0
        for position in range(index_offset, index_offset + 16 * entries, 16):
            entry = _number(blob, position, 16)
            offset, length, mapped = (
                512 * (entry >> at & (1 << bits) - 1) for at, bits in ((0, 50), (50, 14), (64, 55))
            )
            zeroed, tag = entry >> 119 & 1, entry >> 120
            assert covered <= offset < offset + length <= virtual_size
            assert 4096 <= mapped <= index_offset - (0 if zeroed else length)
            assert tag == 0
            disk[offset : offset + length] = bytes(length) if zeroed else blob[mapped : mapped + length]
            covered = offset + length
    return disk
