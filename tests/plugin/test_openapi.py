"""The OpenAPI document of plugins' operations."""

from pydantic import create_model

from agentenv_host.api.openapi import document
from agentenv_host.plugin.operations import Operation


def test_models_of_the_same_name_keep_their_own_fields():
    def listing(field):
        async def search(call) -> list[create_model("Item", **{field: int})]: ...

        return Operation("GET", f"/{field}", (200,), True, search)

    found = document([listing(field) for field in "abc"])
    for field in "abc":
        schema = found["paths"][f"/{field}"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
        assert found["components"]["schemas"][schema["items"]["$ref"].rpartition("/")[2]]["required"] == [field]
