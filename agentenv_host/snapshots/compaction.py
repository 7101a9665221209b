"""Which layers of a long chain to merge, and what that does to a manifest. No I/O."""

from agentenv_host.plugin.manifest import Manifest
from agentenv_host.plugin.storage import Layer, Layers

MAX_DEPTH = 16


def _chains(manifest: Manifest) -> tuple[Layers, ...]:
    """The lowest memory layer is the template's boot, which its every descendant shares."""
    return manifest.changes, manifest.memory_layers[1:], *(drive.changes for drive in manifest.drives)


def depth(manifest: Manifest) -> int:
    return max(map(len, _chains(manifest)))


def run_to_merge(manifest: Manifest) -> Layers:
    """The top of the longest chain, enough to halve it.

    The run grows downwards only while each layer is no larger than those above it together. So a byte is
    copied again only when the layer around it doubles, however many captures follow. It does not grow into
    the memory's base, which other sandboxes share.
    """
    chain = max(_chains(manifest), key=len)
    start, base_id = MAX_DEPTH // 2 - 1, manifest.memory and manifest.memory.base_id
    while start and (below := chain[start - 1]).id != base_id:
        if below.stored_bytes > sum(layer.stored_bytes for layer in chain[start:]):
            break
        start -= 1
    return chain[start:]


def with_merged(manifest: Manifest, run: Layers, merged: Layer) -> Manifest:
    """The same snapshot, with `merged` for `run` if it has the whole of it."""

    def replaced(chain: Layers) -> Layers:
        for start in range(len(chain)):
            if chain[start : start + len(run)] == run:
                return (*chain[:start], merged, *chain[start + len(run) :])
        return chain

    return manifest.with_chains(replaced)
