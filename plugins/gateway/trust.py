"""The command that makes a guest trust the gateway's authority. It needs nothing of the image."""

from agentenv_host.plugin.envd import Command
from agentenv_host.plugin.tree_archive import GUEST_BUSYBOX

_SCRIPT = r"""
own=/usr/local/share/ca-certificates/agentenv-gateway.crt
[ ! -f $own ] || [ "$(cat $own)" != "$1" ] || exit 0

bundle=
for each in /etc/ssl/cert.pem /etc/ssl/ca-bundle.pem /etc/pki/tls/certs/ca-bundle.crt \
    /etc/ssl/certs/ca-certificates.crt; do
    if [ -f $each ]; then
        printf '\n%s\n' "$1" >>$each
        bundle=$each
    fi
done

mkdir -p ${own%/*} /etc/profile.d
{
    echo "export NODE_EXTRA_CA_CERTS=\"\${NODE_EXTRA_CA_CERTS:-$own}\" DENO_CERT=\"\${DENO_CERT:-$own}\""
    # These replace a program's own authorities, so they are set only where the system has some.
    for name in ${bundle:+SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE AWS_CA_BUNDLE}; do
        echo "export $name=\"\${$name:-$bundle}\""
    done
} >/etc/profile.d/agentenv-gateway.sh
printf '%s\n' "$1" >$own
"""


def trusting(pem: str) -> Command:
    return Command((GUEST_BUSYBOX, "sh", "-euc", _SCRIPT, "sh", pem.strip()), "root", cwd="/")
