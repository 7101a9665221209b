"""Pushes the disk of a template or snapshot to a registry, as an image that starts lazily."""

import functools
import tempfile
from collections.abc import Mapping

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.images import ImageConfig, Pushed
from agentenv_host.plugin.manifest import Manifest, Startup
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.builder.fair_queue import FairQueue
from agentenv_plugins.builder.jobs import Job, Jobs
from agentenv_plugins.builder.transfers import READY_LABEL, START_LABEL, Transfers


class Pushes:
    def __init__(self, host: Host, services: BuilderServices, jobs: Jobs, transfers: Transfers) -> None:
        self._host = host
        self._source = services.images
        self._storage = services.storage
        self._names = services.names
        self._jobs = jobs
        self._transfers = transfers

    async def push(self, name: str, reference: str) -> Job:
        self._source.check_reference(reference)
        job = self._jobs.new((await self._names.get(name)).name)

        async def work(lease: Lease) -> Snapshot:
            image = await self._transfers.disk_of_template(name, lease)  # before its turn, since it may need a pull's
            async with self._transfers.queue.place(job.team):
                await self.send(image.manifest, reference, job)
            return image

        return self._jobs.start(job, FairQueue(1), work)

    async def send(self, manifest: Manifest, reference: str, job: Job, more_labels: Mapping[str, str] = {}) -> None:
        pushed = []
        for number, layer in enumerate(manifest.disk, 1):
            job.say(f"Layer {number} of {len(manifest.disk)}")
            with host_failure("pack a layer"), tempfile.TemporaryFile(dir=self._host.home) as scratch:
                blob = await self._storage.export_layer(layer, scratch)
                sent = await in_own_thread(functools.partial(self._source.push_blob, reference, blob))
            job.say(f"{blob.digest[:19]}, {blob.size / 2**20:.1f} MiB, {'sent' if sent else 'is there already'}")
            pushed.append(Pushed(manifest.layer_format, blob.digest, blob.size, blob.index_digest))
        defaults, startup = manifest.defaults, manifest.startup or Startup()
        labels = {key: text for key, text in ((START_LABEL, startup.start), (READY_LABEL, startup.ready)) if text}
        labels = {**defaults.image.labels, **labels, **more_labels}
        config = ImageConfig(defaults.user, defaults.workdir, defaults.environment, labels, defaults.image)
        job.say(f"It is {await in_own_thread(lambda: self._source.push_image(reference, config, pushed))}")
