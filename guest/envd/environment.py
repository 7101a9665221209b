"""The variables that commands and the image's own process have in common."""

from .accounts import Account
from .control import Sandbox
from .http_server import Exchange

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def environment_of(sandbox: Sandbox, account: Account) -> dict[str, str]:
    return {"HOME": account.home} | _for_any_user(sandbox)


async def reply_with_variables(exchange: Exchange, sandbox: Sandbox) -> None:
    """For a server that was started in the template, before the sandbox had any."""
    exchange.reply_json(200, _for_any_user(sandbox))


def _for_any_user(sandbox: Sandbox) -> dict[str, str]:
    return {"HOSTNAME": sandbox.id} | sandbox.environment | {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": sandbox.id}
