"""A reader of layers that shares no code with ours, written from overlaybd's two format_spec.md files."""

import io
import tarfile

import lz4.block

MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("65 7E 63 D2 94 44 08 4C A2 D2 C8 EC 4F CF AE 8A")
ZFILE_MAGIC = b"ZFile\0\1\0" + bytes.fromhex("74 75 6A 69 2E 79 79 66 40 41 6C 69 62 61 62 61")


def _number(data, offset, size):
    return int.from_bytes(data[offset : offset + size], "little")


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


_CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def crc32c(data, state):
    """As upstream's code has it, with no inversions."""
    for byte in data:
        state = state >> 8 ^ _CRC_TABLE[state & 255 ^ byte]
    return state


def unpack(packed):
    """From a tar around a ZFile of LZ4 blocks with checksums."""
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert archive.getnames()[0] == "overlaybd.commit"  # upstream reads no further
        blob = archive.extractfile("overlaybd.commit").read()
    header, trailer = blob[:512], blob[-512:]
    assert header[:24] == trailer[:24] == ZFILE_MAGIC
    assert (header[32] & 0b111, trailer[32] & 0b111) == (0b011, 0b110)  # is_header, data, sealed
    for end in (header, trailer):
        assert _number(end, 28, 4) == crc32c(end[:28] + bytes(4) + end[32:], 0)
        assert (end[76], end[78], end[88]) == (1, 0, 1)  # LZ4, no dictionary, checksums
    table_offset, blocks, original_size = (_number(trailer, offset, 8) for offset in (40, 48, 56))
    table = blob[table_offset:-512]
    assert (len(table), crc32c(table, 0)) == (4 * blocks, _number(trailer, 64, 4))

    original, position = bytearray(), 512
    for number in range(blocks):
        end = position + _number(table, 4 * number, 4)
        assert _number(blob, end - 4, 4) == crc32c(blob[position : end - 4], 100007)
        original += lz4.block.decompress(blob[position : end - 4], _number(trailer, 72, 4))
        position = end
    assert (position, len(original)) == (table_offset, original_size)
    return original


def read_stack(paths):
    """The whole disk, lowest layer first. Each file is named for its UUID."""
    disk = bytearray()
    for path in paths:
        blob = path.read_bytes()
        blob = blob if blob.startswith(MAGIC) else unpack(blob)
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
