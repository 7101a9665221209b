"""Copies an image from one registry to another, converted so that it starts lazily. It makes no template."""

import itertools

from agentenv_host.plugin.errors import AgentenvError, InvalidError, NotFoundError
from agentenv_host.plugin.images import Image, ImageSource
from agentenv_host.plugin.snapshots import Lease
from agentenv_host.plugin.templates import split_reference
from agentenv_host.plugin.threads import in_own_thread
from agentenv_plugins.builder.jobs import Job, Jobs
from agentenv_plugins.builder.pushes import Pushes
from agentenv_plugins.builder.transfers import SOURCE_LABEL, Transfers

CACHED_IMAGES = 8
"""The latest stay in the cache. A base that the next one shares is then converted once, and is the same blobs."""


class LazyCopies:
    def __init__(self, images: ImageSource, jobs: Jobs, transfers: Transfers, pushes: Pushes) -> None:
        self._images = images
        self._jobs = jobs
        self._transfers = transfers
        self._pushes = pushes
        self._cache_keys = itertools.cycle(f"copied {number}" for number in range(CACHED_IMAGES))

    def start(self, source: str, destination: str) -> Job:
        self._images.check_reference(source)
        self._images.check_reference(destination)
        if "@" in destination:
            raise InvalidError(f"the destination {destination} has a digest", hint="give it a tag instead")
        job = self._jobs.new(split_reference(destination)[0])

        async def work(lease: Lease) -> None:
            job.say(f"Pulling {source}")
            image = await in_own_thread(lambda: self._images.fetch(source, None))
            assert image.pinned
            if existing := await self._existing(destination, job):
                if existing.config.labels.get(SOURCE_LABEL) == image.pinned:
                    job.say(f"{destination} is there already")
                    return
                if existing.pinned == image.pinned:
                    raise InvalidError(f"{destination} is the image itself", hint="choose another destination")
            snapshot = await self._transfers.store(image, job, lease, shared=True)
            await lease.cache(next(self._cache_keys), snapshot)
            job.say(f"Pushing {destination}")
            await self._pushes.send(snapshot.manifest, destination, job, {SOURCE_LABEL: image.pinned})

        return self._jobs.start(job, self._transfers.queue, work, key=f"copy {source} {destination}")

    async def _existing(self, destination: str, job: Job) -> Image | None:
        try:
            return await in_own_thread(lambda: self._images.fetch(destination, None))
        except NotFoundError:
            return None
        except AgentenvError as error:  # many registries deny access to a repository until its first push
            job.say(f"Taking {destination} for unfinished, since it cannot be read: {error}", "warn")
            return None
