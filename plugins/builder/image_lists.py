"""The lists of images that `--from-file` names. No I/O."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Copy:
    source: str
    destination: str | None
    problem: str | None = None
    """Why its line cannot be carried out."""


def entries(text: str) -> list[str]:
    """Each line once, without comments and spare spaces. Files that were joined have byte order marks inside."""
    lines = (" ".join(line.partition("#")[0].split()) for line in text.replace("\ufeff", "").splitlines())
    return list(dict.fromkeys(filter(None, lines)))


def copies(text: str, prefix: str | None) -> list[Copy]:
    """A line is SOURCE DESTINATION, or SOURCE alone to go under `prefix`. No two may share a destination."""
    found, sources = [], dict[str, str]()
    for entry in entries(text):
        source, *rest = entry.split()
        if len(rest) > 1:
            found.append(Copy(source, None, "its line has more than a source and a destination"))
        elif not (destination := rest[0] if rest else prefix and _under(prefix, source)):
            found.append(Copy(source, None, "it has no destination (put one after it, or give --to)"))
        elif not (first := sources.get(_tagged(destination))):
            sources[_tagged(destination)] = source
            found.append(Copy(source, destination))
        elif _tagged(first) != _tagged(source):
            found.append(Copy(source, destination, f"{destination} is already the destination of {first}"))
    return found


def _under(prefix: str, source: str) -> str:
    """The prefix takes the place of the registry. The copy has another digest, so a digest alone becomes a tag."""
    name, _, digest = source.partition("@")
    registry, slash, rest = name.partition("/")
    if slash and (registry == "localhost" or "." in registry or ":" in registry):
        name = rest
    if digest and ":" not in name:
        name += ":" + digest.replace(":", "-")[:128]
    return _tagged(f"{prefix.rstrip('/')}/{name}")


def _tagged(image: str) -> str:
    return image if ":" in image.rpartition("/")[2] else f"{image}:latest"
