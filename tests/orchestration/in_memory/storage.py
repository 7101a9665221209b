"""A block storage provider whose layers are dicts."""

import hashlib
import pickle
import uuid

from agentenv_host.plugin.blobs import FileBlob
from agentenv_host.plugin.errors import DamagedError
from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.storage import BlockStorage, Layer
from tests.orchestration.in_memory.blocks import BLOCK_BYTES, Device, Image
from tests.orchestration.in_memory.calls import call_of


class InMemoryStorage(BlockStorage):
    name = "in-memory"
    layer_format = "in-memory"

    def __init__(self, host):
        self._host = host

    def image_of(self, layers):
        missing = [layer.id for layer in layers if layer.id not in self._host.layers]
        self._host.require(not missing, f"the layers {missing} are missing")
        return Image.of_stack([self._host.layers[layer.id] for layer in layers])

    def _open(self, layers):
        for layer_id in self._host.damaged_layers & {layer.id for layer in layers}:
            raise DamagedError(f"the layer {layer_id} is damaged")
        return self.image_of(layers)

    def store(self, layer_id, image):
        self._host.require(layer_id not in self._host.layers, f"the layer {layer_id} exists already")
        self._host.layers[layer_id] = image
        return Layer(layer_id, len(image.blocks) * BLOCK_BYTES)

    # Devices.

    @call_of("storage")
    def prepare_disk(self, slot, size_bytes):
        self._host.require(slot not in self._host.devices, f"slot {slot} still has the devices of its last VM")
        return self._attach(slot, Device("blank", (), Image(size_bytes // BLOCK_BYTES, {}), writable=True))

    @call_of("storage")
    def attach_disk(self, slot, drive, layers):
        self._host.require(not self._find_disk(slot, drive), f"slot {slot} has a drive {drive} already")
        return self._attach(slot, Device(drive, layers, self._open(layers), writable=True))

    @call_of("storage")
    def attach_read_only(self, slot, layers):
        return self._attach_shared(slot, ("disk", layers), layers)

    @call_of("storage")
    def attach_memory(self, slot, key, layers, *, write_open):
        return self._attach_shared(slot, ("memory", key), layers)

    @call_of("storage")
    def release(self, slot):
        self._host.require(not self._host.vmm_in(slot), f"the disks of slot {slot} are released under its VMM")
        self._host.disk_faults.pop(slot, None)
        self._host.uppers = {name: upper for name, upper in self._host.uppers.items() if upper[0] != slot}
        for device in set(self._host.devices.pop(slot, ())) - self._attached():
            device.close()

    async def trim_page_cache(self):
        pass

    @call_of("storage")
    def faults(self):
        return dict(self._host.disk_faults)

    def _attach(self, slot, device):
        self._host.devices.setdefault(slot, []).append(device)
        return device.path

    def _attach_shared(self, slot, name, layers):
        image, shared = self._open(layers), next((each for each in self._attached() if each.name == name), None)
        return self._attach(slot, shared or Device(name, layers, image, writable=False))

    def _attached(self):
        return {device for devices in self._host.devices.values() for device in devices}

    def _find_disk(self, slot, drive):
        return next((device for device in self._host.devices.get(slot, ()) if device.name == drive), None)

    def _disk(self, slot, drive):
        self._host.require(disk := self._find_disk(slot, drive), f"slot {slot} has no drive {drive}")
        return disk

    # Captures.

    @call_of("storage")
    def flush_disk(self, slot, drive):
        self._disk(slot, drive)

    @call_of("storage")
    def switch_disk(self, slot, drive):
        vmm, disk = self._host.vmm_in(slot), self._disk(slot, drive)
        self._host.require(not vmm or vmm.guest.is_frozen, f"the disk of slot {slot} is switched while its guest runs")
        image = disk.read()
        if (changes := image.changes_since(disk.below)).blocks:
            disk.switched.append(changes)
        disk.below = image

    @call_of("storage")
    def seal_disk(self, slot, drive):
        disk = self._disk(slot, drive)
        while disk.switched:
            disk.sealed += (self.store(str(uuid.UUID(int=next(self._host.numbers))), disk.switched.pop(0)),)
        return disk.sealed

    @call_of("storage")
    def rebase_disk(self, slot, drive, layers):
        disk = self._disk(slot, drive)
        image = self.image_of(layers)
        differs = image.count != disk.below.count or image.changes_since(disk.below).blocks
        self._host.require(not differs, f"the disk of slot {slot} is rebased on layers that hold other bytes")
        disk.layers, disk.switched, disk.sealed = layers, [], ()

    # Disks that outlive their VMs.

    @call_of("storage")
    def upper_of(self, slot, drive):
        disk, upper_id = self._disk(slot, drive), f"upper {next(self._host.numbers)}"
        self._host.uppers[upper_id] = slot, disk, disk.below
        return upper_id

    @call_of("storage")
    def salvage_disk(self, upper_id):
        self._host.require(upper_id in self._host.uppers, f"{upper_id} is salvaged after its slot's release")
        slot, disk, below = self._host.uppers[upper_id]
        self._host.require(not self._host.vmm_in(slot), f"the disk of slot {slot} is salvaged under its VMM")
        layer = self.store(str(uuid.UUID(int=next(self._host.numbers))), disk.read().changes_since(below))
        disk.sealed += (layer,)
        return (layer,)

    # Layers.

    @call_of("storage")
    def check_layers(self, layers):
        self._open(list(layers))

    @call_of("storage")
    def write_layer(self, layer_id, image, parents):
        if parents:
            self.image_of(parents)
        return self.store(layer_id, Image.of_file(image))

    @call_of("storage")
    def merge_layers(self, layer_id, layers):
        return self.store(layer_id, self.image_of(layers))

    @call_of("storage")
    def disk_bytes(self, layers):
        return self.image_of(layers).count * BLOCK_BYTES

    @call_of("storage")
    def read_patch(self, layers, limit_bytes):
        blocks = dict(sorted(self._open(layers).blocks.items()))
        if len(blocks) * BLOCK_BYTES > limit_bytes or any(layer.remote for layer in layers):
            return None
        return MemoryPatch([range(n * BLOCK_BYTES, (n + 1) * BLOCK_BYTES) for n in blocks], b"".join(blocks.values()))

    @call_of("storage")
    def import_layer(self, layer_id, blob):
        return self.store(layer_id, pickle.loads(b"".join(blob.chunks())))

    @call_of("storage")
    def export_layer(self, layer, scratch):
        scratch.write(data := pickle.dumps(self.image_of([layer])))
        scratch.flush()
        return FileBlob(scratch.fileno(), 0, len(data), f"sha256:{hashlib.sha256(data).hexdigest()}")

    async def limit_fetched(self, limit_bytes):
        pass

    @call_of("storage")
    def detached_layers(self):
        return self._detached()

    @call_of("storage")
    def delete_layers(self, layer_ids):
        for layer_id in self._detached() & set(layer_ids):
            del self._host.layers[layer_id]

    def _detached(self):
        return self._host.layers.keys() - {layer.id for each in self._attached() for layer in each.layers + each.sealed}
