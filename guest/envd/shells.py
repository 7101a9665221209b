"""Makes the SDKs' `/bin/bash -l` work in container images, which may lack bash or reset PATH at login."""

import os

from .errors import Code, RequestError

BASH, SH = "/bin/bash", "/bin/sh"
KEPT_PATH = "AGENTENV_PATH"
PROFILE_FOLDER = "/etc/profile.d"
PROFILE = f"{PROFILE_FOLDER}/00-agentenv.sh"
PROFILE_LINE = f'if [ -n "${{{KEPT_PATH}-}}" ]; then PATH=${KEPT_PATH}; unset {KEPT_PATH}; fi'
"""Most /etc/profile files reset PATH and then read this folder. What the other files add to PATH stays."""


def available(program: str) -> str:
    """The SDKs ask for bash whatever the image has."""
    if program not in (BASH, SH) or os.path.exists(program):
        return program
    if os.path.exists(SH):
        return SH
    message = f"the image has no shell, neither {BASH} nor {SH}; run its programs with `agentenv exec`"
    raise RequestError(Code.FAILED_PRECONDITION, message)
