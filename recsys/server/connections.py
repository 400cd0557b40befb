"""Closing connections whose client neither asks nor reads. uvicorn does so only between one request and the next."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

IDLE_SECONDS = 10.0


class WatchedConnection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, earlier: object) -> None:
        """A new request, or more of an answer sent, is progress. Parts of a request's head are not."""
        is_ours = self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused
        progress = (self.cycle, is_ours, self.transport.get_write_buffer_size())
        if progress == earlier and not is_ours:
            self.transport.abort()
        else:
            self._timer: asyncio.TimerHandle = self.loop.call_later(IDLE_SECONDS, self._watch, progress)
