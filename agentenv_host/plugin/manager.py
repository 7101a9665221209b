"""Finds the plugins, and is the only caller of their hooks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pluggy

from agentenv_host.plugin import hooks
from agentenv_host.plugin.density import Density
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.images import ImageSource
from agentenv_host.plugin.network import Networking
from agentenv_host.plugin.provider import Provider
from agentenv_host.plugin.proxy import Proxy
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.plugin.vmm import Vmm

ProviderT = TypeVar("ProviderT", bound=Provider)


@dataclass(frozen=True)
class InstalledPlugin:
    name: str
    distribution: str
    """With its version."""
    hooks: list[str]


class PluginManager:
    def __init__(self, extra: Iterable[object] = ()) -> None:
        """Load every installed plugin, and the `extra` ones."""
        self._pluggy = pluggy.PluginManager(hooks.PROJECT)
        self._pluggy.add_hookspecs(hooks)
        self._pluggy.load_setuptools_entrypoints(hooks.PROJECT)
        for plugin in extra:
            self._pluggy.register(plugin)
        self._pluggy.check_pending()

    def describe(self) -> list[InstalledPlugin]:
        return [
            InstalledPlugin(
                str(self._pluggy.get_name(plugin)),
                f"{distribution.project_name} {distribution.version}",
                [hook.name for hook in self._pluggy.get_hookcallers(plugin) or ()],
            )
            for plugin, distribution in self._pluggy.list_plugin_distinfo()
        ]

    def settings(self) -> Sequence[type[Settings]]:
        models: list[type[Settings]] = self._pluggy.hook.agentenv_settings()
        _refuse_duplicates("configuration table", [model.table for model in models])
        return models

    def vmm(self, host: Host) -> Sequence[Vmm]:
        return _flatten("vmm", self._pluggy.hook.agentenv_vmm(host=host))

    def storage(self, host: Host) -> Sequence[BlockStorage]:
        return _flatten("storage", self._pluggy.hook.agentenv_storage(host=host))

    def images(self, host: Host) -> Sequence[ImageSource]:
        return _flatten("images", self._pluggy.hook.agentenv_images(host=host))

    def network(self, host: Host) -> Sequence[Networking]:
        return _flatten("network", self._pluggy.hook.agentenv_network(host=host))

    def density(self, host: Host) -> Sequence[Density]:
        return _flatten("density", self._pluggy.hook.agentenv_density(host=host))

    def proxy(self, host: Host) -> Sequence[Proxy]:
        return _flatten("proxy", self._pluggy.hook.agentenv_proxy(host=host))


def _flatten(kind: str, offers: Iterable[Sequence[ProviderT]]) -> list[ProviderT]:
    providers = [provider for offer in offers for provider in offer]
    _refuse_duplicates(f"{kind} provider", [provider.name for provider in providers])
    return providers


def _refuse_duplicates(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise HostError(f"two plugins claim the {what} {name!r}", hint="uninstall one of them")
