"""A proxy in front of a server, which can be told to spoil its completions."""

import asyncio
import re
import threading

import aiohttp
from aiohttp import web


def _error(status):
    error = {"error": {"code": status, "message": "no", "type": "error"}}
    return web.json_response(error, status=status)


def _foreign_token(data):
    return re.sub(rb'"(tokens|token_ids)": ?\[\d+\]', rb'"\1":[7000000]', data)


# Instead of the server's answer.
ANSWERS = {
    **{str(status): lambda status=status: _error(status) for status in (400, 401, 429, 500, 503)},
    "html": lambda: web.Response(text="<html>Welcome</html>", content_type="text/html"),
    "empty": web.Response,
}
# What becomes of each part of the server's answer.
EDITS = {
    "foreign token": _foreign_token,
    "not json": lambda data: data.replace(b"{", b"<"),
    "no events": lambda data: b": ping\n\n",
}
PACE = 0.004  # Seconds for each event, so that a fault finds even a tiny model in mid-sentence.
FAULTS = (*ANSWERS, *EDITS, "cut", "silence", "only streams")


class FaultyProxy:
    """`fault` is one of FAULTS, or None. It also strikes the streams that are under way."""

    def __init__(self, server):
        self.fault, self.server, self.completions = None, server, 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._start())

    @property
    def settings(self):
        return self.server.settings | {"engine_url": self.url}

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self):
        connector = aiohttp.TCPConnector(force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, read_bufsize=2**22)
        application = web.Application(client_max_size=2**24)
        application.router.add_route("*", "/{path:.*}", self._relay)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _relay(self, request):
        generating = "completion" in request.path
        self.completions += generating
        if generating and self.fault in ANSWERS:
            return ANSWERS[self.fault]()
        url, headers = self.server.url + request.path, {"Content-Type": "application/json"}
        body = await request.read() or None
        async with self._session.request(request.method, url, data=body, headers=headers) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(request)
            async for data in answer.content:  # Line by line.
                if data.startswith(b"data:"):
                    await asyncio.sleep(PACE)
                fault = generating and self.fault
                if fault == "only streams":
                    fault = data.startswith(b"data:") and "not json"
                if fault:
                    if fault == "silence":
                        await asyncio.Future()
                    if fault not in EDITS:
                        break
                await response.write(EDITS[fault](data) if fault else data)
        return response

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
