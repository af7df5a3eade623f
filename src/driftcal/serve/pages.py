"""The pages for people: all streams, one stream, and the routes."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from driftcal.serve import readers, remedies, stream_page
from driftcal.serve.examples import routes_of
from driftcal.serve.overview import by_need, overview
from driftcal.serve.queries import require_known
from driftcal.serve.rendering import public_url, render
from driftcal.serve.requests import Name, service_of
from driftcal.serve.store.maps import MapArchive

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)


@router.get("/")
async def index_page(request: Request) -> str:
    streams, url = by_need(await readers.read_all(request, overview)), public_url(request)
    return render(
        request,
        "streams.html",
        streams=streams,
        trouble=service_of(request).trouble,
        url=url,
        first_command=None if streams else routes_of(request.app.openapi(), url)[0].curl,
    )


@router.get("/streams/{name}", name="stream_page")
async def one_stream_page(name: Name, request: Request) -> str:
    """The query narrows the history, as in `?country=FR`."""
    service, url = service_of(request), public_url(request)
    async with service.reading(name) as stream:
        require_known(request, stream_page.parameters_of(stream))
        seen = await asyncio.to_thread(stream_page.look_at, stream, dict(request.query_params))
    parts = await asyncio.to_thread(stream_page.parts_of, seen)
    curl = remedies.Commands(f"{url}/v1/streams/{name}", request.app.state.needs_token)
    known = seen.steered, seen.findings, seen.now, MapArchive(service.store, name)
    parts |= await asyncio.to_thread(remedies.parts_of, *known, curl)
    return render(request, "stream.html", trouble=service.trouble, url=url, **parts)


@router.get("/docs")
async def docs_page(request: Request) -> str:
    """The OpenAPI description as plain HTML, since Swagger UI needs scripts from the network."""
    api, url = request.app.openapi(), public_url(request)
    return render(request, "docs.html", api=api, url=url, routes=routes_of(api, url))
