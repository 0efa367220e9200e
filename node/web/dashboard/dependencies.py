"""Gives the API's routes the arguments that they share: the sources, and the page to return."""

from typing import Annotated

from fastapi import Depends, Query, Request

from node.web.dashboard.paging import Paging
from node.web.dashboard.sources import Sources

MAX_LIMIT = 100


async def _sources(request: Request) -> Sources:
    sources: Sources = request.app.state.sources
    await sources.poller.note_request()
    return sources


async def _paging(
    limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = 25,
    cursor: Annotated[str | None, Query(description="The `next` of the last page.")] = None,
) -> Paging:
    return Paging(limit, cursor)


Read = Annotated[Sources, Depends(_sources)]
Paged = Annotated[Paging, Depends(_paging)]
