"""Gives an image or a capture the larger root disk and the extra drives that a create asks for."""

from agentenv_host.plugin.builder import Disks, Resolver, WantedDrive
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.manifest import Drive, Manifest
from agentenv_host.plugin.snapshots import Lease, Lookup, Snapshot
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.vmm import MAX_DRIVES
from agentenv_plugins.builder.conversion import Converter
from agentenv_plugins.builder.transfers import Transfers


class Drives:
    def __init__(self, resolver: Resolver, transfers: Transfers, converter: Converter) -> None:
        self._resolver = resolver
        self._transfers = transfers
        self._converter = converter

    async def added_to(self, image: Snapshot, disks: Disks, lease: Lease) -> Snapshot:
        root, drives = image.manifest, list(image.manifest.drives)
        if len(drives) + len(disks.drives) > MAX_DRIVES:
            raise InvalidError(f"a sandbox may have at most {MAX_DRIVES} drives, and the snapshot has {len(drives)}")
        if taken := {drive.mount_path for drive in drives} & {wanted.mount_path for wanted in disks.drives}:
            raise InvalidError(f"the snapshot already has a drive at {min(taken)!r}")
        for wanted in disks.drives:
            layers = wanted.layers or await self._layers_of(wanted, lease)
            drives.append(
                Drive(mount_path=wanted.mount_path, read_only=wanted.read_only, folder=wanted.folder, image=layers)
            )
        added = (await self._resized(root, disks.disk_mib, lease))[len(root.disk) :]

        def build(lookup: Lookup) -> Manifest:
            latest = lookup(image.id)  # which may have been compacted meanwhile
            grown = {"changes": latest.changes + added} if latest.changes else {"image": latest.image + added}
            all_drives = (*latest.drives, *drives[len(root.drives) :])
            return latest.changed(**grown, disk_mib=disks.disk_mib or root.disk_mib, drives=all_drives, memory=None)

        return await lease.add(build)

    async def _layers_of(self, wanted: WantedDrive, lease: Lease) -> Layers:
        if wanted.image:
            source = await self._resolver.disk_of(wanted.image, lease, any_name=False)
        else:
            source = await self._transfers.empty_disk(lease)
        return await self._resized(source.manifest, wanted.disk_mib, lease)

    async def _resized(self, image: Manifest, disk_mib: int | None, lease: Lease) -> Layers:
        if disk_mib and disk_mib < image.disk_mib:
            raise InvalidError(f"a disk can grow but not shrink, and the image's has {image.disk_mib} MiB")
        return await self._converter.grown(image.disk, disk_mib or 0, lease)
