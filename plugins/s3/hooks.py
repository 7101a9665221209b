"""The plugin's entry point. It is not the package itself, so that the block server imports none of the agent."""

from collections.abc import Sequence

from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.store import SnapshotStore
from agentenv_plugins.s3.settings import FolderSettings, S3Settings


@hookimpl
def agentenv_settings() -> type[Settings]:
    return S3Settings


@hookimpl(specname="agentenv_settings")
def agentenv_folder_settings() -> type[Settings]:
    return FolderSettings


@hookimpl
def agentenv_store(host: Host) -> Sequence[SnapshotStore]:
    from agentenv_plugins.s3.folder import FolderStore

    offers: list[SnapshotStore] = [FolderStore(path)] if (path := host.settings(FolderSettings).path) else []
    if (settings := host.settings(S3Settings)).bucket:
        from agentenv_plugins.s3.bucket import BucketStore  # imported late: obstore costs memory

        offers.append(BucketStore(settings, host.home / "s3.json", host.timeout_scale))
    return offers
