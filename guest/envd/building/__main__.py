"""`python -m envd.building TASK ARGUMENTS`, the arguments being a JSON object."""

import json
import sys
from collections.abc import Callable

from ..errors import RequestError
from .account import add_account
from .copying import copy, make_folder

TASKS: dict[str, Callable[..., None]] = {"account": add_account, "copy": copy, "folder": make_folder}

try:
    TASKS[sys.argv[1]](**json.loads(sys.argv[2]))
except (OSError, RequestError) as error:
    sys.exit(str(error))
