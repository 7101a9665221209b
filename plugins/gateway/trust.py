"""The command that makes a guest trust the gateway's authority, and what it writes. It needs nothing of the image."""

from agentenv_host.plugin.disks import PlatformFile
from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.tree_archive import GUEST_BUSYBOX

_OWN = "/usr/local/share/ca-certificates/agentenv-gateway.crt"
_PROFILE = "/etc/profile.d/agentenv-gateway.sh"
_BUNDLES = (
    *("/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem"),
    *("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/certs/ca-certificates.crt"),
)
_REPLACING = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"
"""These replace a program's own authorities, so they are set only where the system has some."""

_SCRIPT = r"""
pem=$1 own=$2 profile=$3 exports=$4
shift 4
[ ! -f $own ] || [ "$(cat $own)" != "$pem" ] || exit 0

while [ $# != 0 ]; do  # each bundle, and the exports that name it
    if [ -f $1 ]; then
        printf '\n%s\n' "$pem" >>$1
        exports=$2
    fi
    shift 2
done

mkdir -p ${own%/*} ${profile%/*}
printf %s "$exports" >$profile
printf '%s\n' "$pem" >$own
"""


def trusting(pem: str) -> Command:
    bundles = [each for bundle in _BUNDLES for each in (bundle, _exports(bundle))]
    arguments = pem.strip(), _OWN, _PROFILE, _exports(None), *bundles
    return Command((GUEST_BUSYBOX, "sh", "-euc", _SCRIPT, "sh", *arguments), "root", cwd="/")


def files_written(pem: str) -> list[PlatformFile]:
    return [
        PlatformFile(_OWN.encode(), f"{pem.strip()}\n".encode()),
        *(PlatformFile(_PROFILE.encode(), _exports(bundle).encode()) for bundle in (None, *_BUNDLES)),
        *(PlatformFile(bundle.encode(), f"\n{pem.strip()}\n".encode(), is_appended=True) for bundle in _BUNDLES),
    ]


def _exports(bundle: str | None) -> str:
    values = dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), _OWN) | dict.fromkeys(_REPLACING, bundle)
    return "".join(f'export {name}="${{{name}:-{path}}}"\n' for name, path in values.items() if path)
