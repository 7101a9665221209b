"""When an export's page cache is dropped."""

from types import SimpleNamespace

from agentenv_plugins.ublk_overlaybd.export import Export, ExportRecord
from agentenv_plugins.ublk_overlaybd.protocol import Kind


def test_a_disk_is_trimmed_long_after_its_use_but_ever_more_rarely(tmp_path):
    """Pages that are still being written survive a trim."""
    uses = (number in (3, 100) for number in range(200))
    disk = SimpleNamespace(was_used=lambda: next(uses), uppers=[])
    record = ExportRecord("disk", Kind.DISK, ublk=True, number=0, layers=[], uppers=[], slots=[0], drive=0)
    export = Export(record, disk, tmp_path / "device", tmp_path / "record")

    trimmed = [number for number in range(200) if export.trim_page_cache()]
    assert trimmed == [3, 4, 5, 7, 11, 19, 35, 100, 101, 102, 104, 108, 116, 132]
