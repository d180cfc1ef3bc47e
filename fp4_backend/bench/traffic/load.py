"""Sending a point's requests through the function behind `vllm bench serve`.

That command's data sets need a tokenizer, and without one it computes no percentiles. So we pass it token ids, and
take its times for each request.
"""

import asyncio
import gc
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.serve import TaskType, benchmark

from fp4_backend.bench.traffic.points import Point, Request
from fp4_backend.bench.traffic.server import HOST, Outcome, Server


def send(
    servers: Mapping[str, Server], point: Point, requests: Sequence[Request], seconds: float
) -> dict[str, Outcome]:
    """To all of the servers at once."""
    samples = [SampleRequest(prompt, len(prompt), reply) for prompt, reply in requests]

    async def to_all() -> list[Outcome]:
        # A run that is cut short leaves vLLM's session open, which is no news.
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)
        return await asyncio.gather(*(_send(server, point, samples, seconds) for server in servers.values()))

    _bypass_proxies()
    np.random.seed(point.seed)  # vLLM draws the arrivals from it
    gc.freeze()  # as the command does, or a collection would count as latency
    with redirect_stdout(StringIO()), warnings.catch_warnings(action="ignore"):
        return dict(zip(servers, asyncio.run(to_all()), strict=True))


async def _send(server: Server, point: Point, samples: list[Any], seconds: float) -> Outcome:
    run = benchmark(
        task_type=TaskType.GENERATION,
        endpoint_type="vllm",
        api_url=f"{server.address}/v1/completions",
        base_url=server.address,
        model_id=None,  # the server has only one
        model_name=None,
        tokenizer=None,
        input_requests=samples,
        request_rate=point.rate or math.inf,
        max_concurrency=point.clients,
        burstiness=1.0,
        ignore_eos=True,
        extra_body={"temperature": int(point.workload.samples > 1)},  # or a group's replies would be the same
        num_warmups=0,
        ready_check_timeout_sec=0,  # the check would put the first request into the prefix cache
        disable_tqdm=True,
        profile=False,
        logprobs=None,
        lora_modules=None,
        extra_headers=None,
        selected_percentile_metrics=[],
        selected_percentiles=[],
        goodput_config_dict={},
    )
    try:
        return await asyncio.wait_for(run, seconds)
    except TimeoutError:
        return None


def _bypass_proxies() -> None:
    """vLLM's client obeys the environment."""
    exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if exempt != "*" and HOST not in exempt.split(","):
        os.environ["no_proxy"] = f"{exempt},{HOST}".lstrip(",")
