"""SGLang's own runners of CUDA graphs, on the CPU. A replay calls the captured function again, on its buffers."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as decodes
from sglang.srt.platforms import current_platform
from sglang.srt.platforms.interface import PlatformCapabilities
from sglang.srt.speculative.eagle_draft_cuda_graph_runner import EAGLEDraftCudaGraphRunner

from fp4_backend.cache.reference import pages

REPLAYS = []  # the size of each graph that ran


class Graphs:
    def __init__(self, *_, **__):
        self.functions = {}

    def capture_one(self, key, function, **_):
        self.functions[key] = function

    def can_run(self, _, key):
        return key in self.functions

    def replay(self, key, *_, **__):
        REPLAYS.append(key.size)
        return self.functions[key]()

    def capture_session(self, *_):
        return nullcontext()

    replay_session = capture_session


def install():
    current_platform.capabilities = PlatformCapabilities(graph_capture=True)
    current_platform.get_full_graph_backend_cls = lambda: Graphs
    current_platform.get_speculative_graph_runner_cls = lambda algorithm, phase: (
        EAGLEDraftCudaGraphRunner if phase == "draft_decode" else None
    )
    cuda_graph_setup.capture_decode_graph = model_runner.capture_decode_graph = lambda model_runner: (
        cuda_graph_setup.GraphCapture(
            runner=decodes.DecodeCudaGraphRunner(model_runner), memory_phase="decode", memory_usage_gb=0, capture_time=0
        )
    )
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    decodes.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    decodes.get_or_create_global_graph_capture_stream = lambda: None
    torch.cpu.Event, torch.cpu.is_current_stream_capturing = MagicMock, lambda: False
    pages.count_broken = lambda *_: None  # the reference's count takes no padding rows
