"""Mixed traffic against a real `vllm serve`, with cancellations, shared prefixes and a cache too small for it.

    python benchmarks/soak.py [MODEL] [--requests N] [--json PATH] [further flags for vllm serve]

It exits with 1 on any error, if a kernel of ours compiles, if memory grows, or if planted facts are recalled less often
than alone.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fp4_backend
from fp4_backend.bench.traffic.server import Server, ServerError, serving
from fp4_backend.common.cascade.planner import CascadePlanner
from fp4_backend.common.tuning import tuning_table

CLIENTS, WAVES = 64, 4
KINDS = {"short": 0.45, "long": 0.25, "sampled": 0.15, "cancelled": 0.15}
# Some 25,000 tokens, where the clients ask for 80,000.
FLAGS = ["--attention-backend", "FP4_STREAM", "--num-gpu-blocks-override", "400", "--max-num-seqs", "48"]
FLAGS += ["--max-model-len", "4096", "--max-num-batched-tokens", "2048", "--no-enable-log-requests"]
ALLOWED_GROWTH_MIB = 64  # after the first wave
_WORDS = (
    ["The baker", "A neighbour", "The old sailor", "Our teacher", "The gardener", "A young painter"],
    ["walked to", "talked about", "drew a picture of", "rested beside", "wrote a poem about", "cycled past"],
    ["the river.", "the market.", "the quiet harbour.", "the orchard.", "the stone bridge.", "the library."],
)


class Probe:
    """Joins vLLM's worker."""

    def memory_in_mib(self) -> dict[str, float]:
        import psutil
        import torch

        sizes = {"allocated": torch.cuda.memory_allocated(), "reserved": torch.cuda.memory_reserved()}
        return {
            name: round(size / 2**20, 1)
            for name, size in (sizes | {"host": psutil.Process().memory_info().rss}).items()
        }

    def share_any_prefix(self) -> None:
        """These prefixes are too short to pay for a cascade, which `share_prefixes` then takes all the same."""
        tuning_table()["cascade"]["least_saving_us"] = 1e-6

    def count_cascades(self) -> int:
        """The steps that were planned with one, since this was first called."""
        if not hasattr(self, "cascades"):
            self.cascades, plan = 0, CascadePlanner.plan

            def counting(*arguments: Any) -> Any:
                self.cascades += (found := plan(*arguments)) is not None
                return found

            CascadePlanner.plan = counting
        return self.cascades


@dataclass(frozen=True)
class Document:
    code: int
    prompt: str

    def is_recalled_by(self, answer: dict[str, Any]) -> bool:
        return answer["choices"][0]["text"].strip().startswith(str(self.code))


def write_documents(count: int, most_sentences: int, rng: random.Random) -> list[Document]:
    """Each opens with one of a few shared texts, and has its fact anywhere behind that."""

    def filler(sentences: int) -> str:
        return " ".join(rng.choice(words) for _ in range(sentences) for words in _WORDS)

    openings, documents = [filler(most_sentences // 10) for _ in range(4)], []
    for code in rng.sample(range(10000, 100000), count):
        before, after = (filler(rng.randrange(most_sentences // 2)) for _ in range(2))
        fact = "the secret code of the vault is"
        prompt = f"{rng.choice(openings)} {before} Note that {fact} {code}. {after} As stated, {fact}"
        documents.append(Document(code, prompt))
    return documents


def ask(server: Server, document: Document, kind: str, seed: int = 0) -> bool | None:
    """Whether the fact was recalled, where the answer is greedy and whole."""
    rng, greedy = random.Random(seed), {"prompt": document.prompt, "temperature": 0}
    if kind == "cancelled":
        with server.open("v1/completions", greedy | {"max_tokens": 300, "ignore_eos": True, "stream": True}) as stream:
            for _ in range(rng.choice([0, 2, 40])):
                if (line := stream.readline()).startswith(b'data: {"error"'):
                    raise ServerError(line.decode())
        return None
    if kind == "sampled":
        server.post("v1/completions", prompt=document.prompt, n=3, top_p=0.9, max_tokens=30, logprobs=2, seed=seed)
        return None
    length = rng.randrange(64, 200) if kind == "long" else 8
    return document.is_recalled_by(server.post("v1/completions", **greedy, max_tokens=length, ignore_eos=True))


def soak(server: Server, requests: int, most_sentences: int) -> dict[str, Any]:
    rng = random.Random(0)
    documents = write_documents(max(requests // 8, 2), most_sentences, rng)
    alone = {document: ask(server, document, "short") for document in documents}
    server.post("reset_prefix_cache")
    for method in "share_any_prefix", "count_cascades":
        server.post("collective_rpc", method=method)
    loaded, errors, memory, started = defaultdict(list), [], [], time.monotonic()
    traffic = list(
        zip(rng.choices(documents, k=requests), rng.choices([*KINDS], [*KINDS.values()], k=requests), strict=True)
    )

    def send(number: int) -> None:
        document, kind = traffic[number]
        try:
            if (recalled := ask(server, document, kind, number)) is not None:
                loaded[document].append(recalled)
        except (ServerError, OSError, ValueError) as error:
            errors.append(f"{kind}: {error}")

    for wave in range(WAVES):
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(send, range(wave, requests, WAVES)))
        memory.append(server.post("collective_rpc", method="memory_in_mib")["results"][0])
    changes = [statistics.fmean(answers) - bool(alone[document]) for document, answers in loaded.items()]
    return {
        "requests": dict(Counter(kind for _, kind in traffic)),
        "seconds": round(time.monotonic() - started),
        "errors": errors,
        "preemptions": server.counter("num_preemptions"),
        "prefix_hit_tokens": server.counter("prefix_cache_hits"),
        "cascade_steps": int(server.post("collective_rpc", method="count_cascades")["results"][0]),
        "memory_mib_after_each_wave": memory,
        "documents": len(loaded),
        "recall_alone": statistics.fmean(bool(alone[document]) for document in loaded),
        "recall_loaded": statistics.fmean(map(statistics.fmean, loaded.values())),
        "recall_change_error": statistics.stdev(changes) / len(changes) ** 0.5,
    }


def late_compilations(log: str) -> dict[str, Any]:
    """vLLM compiles some of its own sampling kernels on first use, with any backend. Those are only listed."""
    late = set(re.findall(r"during inference: (\w+)", log))
    modules = [file.read_text() for file in Path(fp4_backend.__file__).parent.rglob("*.py")]
    source = "".join(module for module in modules if ".jit" in module)
    ours = late & set(re.findall(r"(?:def|class) (\w+)", source))
    return {
        "compilations_watched": "JIT monitor activated" in log,
        "our_late_kernels": sorted(ours),
        "vllms_late_kernels": sorted(late - ours),
    }


def failures(report: dict[str, Any]) -> list[str]:
    first, *_, last = report["memory_mib_after_each_wave"]
    checks = {
        f"{len(report['errors'])} requests failed": report["errors"],
        "vLLM did not watch for compilations": not report["compilations_watched"],
        "our kernels compiled while serving": report["our_late_kernels"],
        "nothing was preempted": not report["preemptions"],
        "no prefix was shared": not report["prefix_hit_tokens"],
        "recall fell": report["recall_loaded"] < report["recall_alone"] - 2 * report["recall_change_error"],
        "the model recalls too little to tell": report["recall_alone"] < 0.5,
        **{f"{name} memory grew": last[name] - first[name] > ALLOWED_GROWTH_MIB for name in last},
    }
    return [failure for failure, applies in checks.items() if applies]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--sentences", type=int, default=320, help="the most in a prompt, of about nine tokens each")
    parser.add_argument("--log", type=Path, default=Path("soak.log"), help="for the server's output")
    parser.add_argument("--json", type=Path)
    arguments, flags = parser.parse_known_args()
    # The server's development routes give the worker's memory.
    flags = [*FLAGS, "--jit-monitor-mode", "warn", "--worker-extension-cls", "soak.Probe", *flags]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "VLLM_SERVER_DEV_MODE": "1"}
    with serving(arguments.model, flags, arguments.log, environment) as server:
        report = soak(server.wait_until_ready(), arguments.requests, arguments.sentences)
    report |= late_compilations(arguments.log.read_text(errors="replace"))
    report = {"report": "soak", "version": 1, **report, "failures": failures(report)}
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1))
    print(json.dumps(report | {"errors": report["errors"][:3]}, indent=1))
    return bool(report["failures"])


if __name__ == "__main__":
    sys.exit(main())
