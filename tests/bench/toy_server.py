"""Stands in for `vllm serve`: it streams empty tokens, and logs its flags and requests as JSON.

$TOY_FAULTS maps a backend to a fault. Those in requests spare the warm-up, whose replies are shorter than 40 tokens.
"""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FLAGS = sys.argv[2:]
BACKEND = FLAGS[FLAGS.index("--attention-backend") + 1] if "--attention-backend" in FLAGS else None
FAULT = json.loads(os.environ.get("TOY_FAULTS", "{}")).get(BACKEND)
FIRST_TOKEN_SECONDS = {"FP4_STREAM": 0.05, "FLASH_ATTN": 0.3, "FLASHINFER": 0.15}.get(BACKEND, 0.1)
served = []


def log(record):
    os.write(1, f"{json.dumps(record)}\n".encode())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, text=""):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        counts = {"num_preemptions": len(served), "prompt_tokens_cached": sum(served) / 4}
        if "--speculative-config" in FLAGS:
            drafts = {"drafts": 2, "draft_tokens": 6, "accepted_tokens": 3}
            counts |= {f"spec_decode_num_{name}": each * len(served) for name, each in drafts.items()}
        lines = [f'vllm:{name}_total{{engine="0"}} {count}' for name, count in counts.items()]
        self.begin("\n".join([*lines, 'vllm:cache_config_info{kv_cache_size_tokens="4096"} 1.0']))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        log(request)
        served.append(len(request["prompt"]))
        tokens = request["max_tokens"]
        fault = FAULT if tokens >= 40 else None
        if FAULT == "refuses all" or (fault == "refuses some" and len(served) % 2):
            return self.send_error(503)
        if fault == "dies":
            log({"note": "RuntimeError: an illegal memory access"})
            os._exit(1)
        if fault == "signals":
            os.kill(int(os.environ["TOY_CALLER"]), signal.SIGTERM)
        time.sleep(60 if fault in ("hangs", "signals") else FIRST_TOKEN_SECONDS)
        events = [{"choices": [{"text": ""}]}] * tokens + [{"usage": {"completion_tokens": tokens}}]
        self.begin("".join(f"data: {json.dumps(event)}\n\n" for event in events))


if __name__ == "__main__":
    engine = subprocess.Popen(["sleep", "120"])
    log({"flags": FLAGS, "processes": [os.getpid(), engine.pid]})
    if FAULT == "cannot start":
        log({"note": "ValueError: no kernel for hunter2-secret"})
        sys.exit(1)
    time.sleep(60 if FAULT == "starts slowly" else 0)
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", int(FLAGS[FLAGS.index("--port") + 1])), Handler).serve_forever()
