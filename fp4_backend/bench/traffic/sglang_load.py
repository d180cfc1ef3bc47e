"""Sending a point's requests to SGLang's servers. Its own load generator is a script, and needs a tokenizer."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from fp4_backend.bench.traffic.points import Point, Request
from fp4_backend.bench.traffic.server import Outcome, Server

_LINE_BYTES = 1 << 22


class _Reply(NamedTuple):
    """Its fields are named as the lists in vLLM's result."""

    output_lens: int
    errors: str
    ttfts: float
    latencies: float
    itls: list[float]


def send(
    servers: Mapping[str, Server], point: Point, requests: Sequence[Request], seconds: float
) -> dict[str, Outcome]:
    """As `load.send`."""

    async def within_time(server: Server) -> Outcome:
        try:
            return await asyncio.wait_for(_send(server, point, requests), seconds)
        except TimeoutError:
            return None

    async def to_all() -> list[Outcome]:
        return await asyncio.gather(*map(within_time, servers.values()))

    return dict(zip(servers, asyncio.run(to_all()), strict=True))


async def _send(server: Server, point: Point, requests: Sequence[Request]) -> Outcome:
    gaps = np.random.default_rng(point.seed).exponential(1 / point.rate if point.rate else 0, len(requests))
    clients = asyncio.Semaphore(point.clients or len(requests))

    async def arrive(request: Request, delay: float) -> _Reply:
        await asyncio.sleep(delay)
        async with clients:
            return await _stream(session, request, temperature=int(point.workload.samples > 1))

    limits: dict[str, Any] = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(server.address, read_bufsize=_LINE_BYTES, **limits) as session:
        start = time.perf_counter()
        replies = await asyncio.gather(*map(arrive, requests, gaps.cumsum().tolist()))
        duration = time.perf_counter() - start
    return {"duration": duration, **dict(zip(_Reply._fields, zip(*replies, strict=True), strict=True))}


async def _stream(session: aiohttp.ClientSession, request: Request, temperature: int) -> _Reply:
    sampling = {"max_new_tokens": request.reply, "temperature": temperature, "ignore_eos": True}
    body = {"input_ids": request.prompt, "sampling_params": sampling, "stream": True}
    start, times, tokens, error = time.perf_counter(), [], 0, ""
    try:
        async with session.post("/generate", json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        error = chunk["error"]["message"]
                    elif chunk["meta_info"]["completion_tokens"] > tokens:
                        tokens = chunk["meta_info"]["completion_tokens"]
                        times.append(time.perf_counter() - start)
    except aiohttp.ClientError as failure:
        error = f"{type(failure).__name__}: {getattr(failure, 'message', failure)}"
    first, last = (times[0], times[-1]) if times else (0.0, 0.0)
    return _Reply(tokens, error, first, last, np.diff(times).tolist())
