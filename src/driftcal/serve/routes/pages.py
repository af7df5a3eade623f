"""The routes of the HTML pages: all streams, one stream, and the route reference."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from driftcal.serve.middleware import check_parameters
from driftcal.serve.overview import by_urgency
from driftcal.serve.pages import interventions, stream_page
from driftcal.serve.pages.curl import routes_of
from driftcal.serve.pages.rendering import public_url, render
from driftcal.serve.routes.common import Name, service_of
from driftcal.serve.routes.internal import read_overviews
from driftcal.serve.store.maps import MapArchive

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)


@router.get("/")
async def index_page(request: Request) -> str:
    streams, url = by_urgency(await read_overviews(request)), public_url(request)
    return render(
        request,
        "streams.html",
        streams=streams,
        write_error=service_of(request).write_error,
        url=url,
        first_command=None if streams else routes_of(request.app.openapi(), url)[0].curl,
    )


@router.get("/streams/{name}", name="stream_page")
async def one_stream_page(name: Name, request: Request) -> str:
    """The query selects a subgroup for the history, as in `?country=FR`."""
    service, url = service_of(request), public_url(request)
    async with service.reading(name) as stream:
        check_parameters(request, stream_page.query_parameters(stream))
        view = await asyncio.to_thread(stream_page.StreamView, stream, dict(request.query_params))
    archive, needs_token = MapArchive(service.store, name), request.app.state.needs_token
    values = await asyncio.to_thread(stream_page.template_values, view)
    values |= await asyncio.to_thread(
        interventions.template_values, view, archive, url, needs_token
    )
    return render(request, "stream.html", write_error=service.write_error, url=url, **values)


@router.get("/docs")
async def docs_page(request: Request) -> str:
    """The OpenAPI document as plain HTML, since Swagger UI needs scripts from the network."""
    api, url = request.app.openapi(), public_url(request)
    return render(request, "docs.html", api=api, url=url, routes=routes_of(api, url))
