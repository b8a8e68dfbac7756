"""The pages at `/` and `/fleet`, and their scripts and styles."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_FOLDER = Path(__file__).parents[1] / "page"

# By the path of their URL. They hold no secret, so they need no key.
PAGE_FILES = {f"/page/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _TYPES}
PAGE_FILES["/"] = PAGE_FILES.pop("/page/index.html")
PAGE_FILES["/fleet"] = PAGE_FILES.pop("/page/fleet.html")


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {path: file.read_bytes() for path, file in PAGE_FILES.items()}

    @router.get("/")
    @router.get("/fleet")
    @router.get("/page/{name}")
    async def read(http: Request) -> Response:
        if (path := http.scope["path"]) not in contents:
            raise HTTPException(404)
        # Or a browser might run a cached script of another version with this page.
        headers = {"Cache-Control": "no-cache"}
        if path == "/fleet":  # Or another site could frame it, and trick an admin into a click.
            headers["Content-Security-Policy"] = "frame-ancestors 'none'"
        return Response(contents[path], 200, headers, _TYPES[PAGE_FILES[path].suffix])

    return router
