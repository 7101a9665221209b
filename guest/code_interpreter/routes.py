"""The HTTP routes. Their errors are plain text, which the clients show."""

import json
from contextlib import aclosing
from typing import Annotated, TypeVar

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field, ValidationError

from .contexts import Context, Contexts, RefusedError

MAX_BODY_BYTES = 64 << 20

_Body = TypeVar("_Body", bound=BaseModel)
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Execute(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[Annotated[str, Field(pattern=r"^[^\x00=]+$")], _Text] | None = None


class _NewContext(BaseModel):
    language: str | None = None
    cwd: _Text | None = None


def make_app(contexts: Contexts, envd_url: str) -> web.Application:
    async def execute(request: web.Request) -> web.StreamResponse:
        environment = await _sandbox_environment(envd_url, request.headers.get("X-Access-Token", ""))
        body = await _parse(request, _Execute)
        if body.context_id and body.language:
            raise RefusedError("give a context or a language, not both")
        if body.context_id:
            context = contexts.get(body.context_id)
        else:
            context = await contexts.default(body.language or "python", environment)
        async with aclosing(context.execute(body.code, environment, body.env_vars or {})) as outputs:
            reply = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
            await reply.prepare(request)
            async for output in outputs:
                await reply.write(_line(output))
        await reply.write_eof(_line({"type": "end_of_execution"}))
        return reply

    async def create(request: web.Request) -> web.Response:
        body = await _parse(request, _NewContext)
        return web.json_response(_describe(await contexts.create(body.language or "python", body.cwd, {})))

    async def list_all(_: web.Request) -> web.Response:
        return web.json_response([_describe(context) for context in contexts])

    async def restart(request: web.Request) -> web.Response:
        await contexts.get(request.match_info["id"]).restart()
        return web.Response()

    async def remove(request: web.Request) -> web.Response:
        await contexts.remove(request.match_info["id"])
        return web.Response()

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="OK")

    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_refusals])
    app.add_routes(
        [
            web.post("/execute", execute),
            web.post("/contexts", create),
            web.get("/contexts", list_all),
            web.post("/contexts/{id}/restart", restart),
            web.delete("/contexts/{id}", remove),
            web.get("/health", health),
        ]
    )
    return app


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusedError as error:
        return web.Response(status=error.status, text=str(error))


async def _sandbox_environment(envd_url: str, token: str) -> dict[str, str]:
    """Asked for each time, since a fork has another token and other variables. It also checks the token."""
    async with aiohttp.request("GET", f"{envd_url}/envs", headers={"X-Access-Token": token}) as reply:
        if reply.status == 401:
            raise RefusedError("X-Access-Token is missing or is not this sandbox's token", 401)
        reply.raise_for_status()
        environment: dict[str, str] = await reply.json()
    return environment


async def _parse(request: web.Request, model: type[_Body]) -> _Body:
    try:
        return model.model_validate_json(await request.read())
    except ValidationError as error:
        first = error.errors()[0]
        raise RefusedError(f"{'.'.join(map(str, first['loc']))[:200] or 'the body'}: {first['msg']}") from None


def _describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": context.cwd}


def _line(output: object) -> bytes:
    """In ASCII, since the Python client also breaks lines at characters such as U+2028."""
    return json.dumps(output).encode() + b"\n"
