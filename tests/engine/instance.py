"""A decode instance and its FFN ranks as processes, forked so that vLLM is imported only once.

vllm-ascend keeps its configuration in globals, so the calling process never makes one.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
import urllib.request
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.plugins import load_general_plugins
from vllm.v1.engine.async_llm import AsyncLLM

from ascend_runtime import contract
from ascend_runtime.afd import ffn
from ascend_sandbox.npu import settings

load_general_plugins()
import vllm_ascend.worker.worker  # noqa: E402, F401
from vllm_ascend import _build_info  # noqa: E402
from vllm_ascend.device import device_config, hardware_profile  # noqa: E402

ports = itertools.count(3000, 100)
_fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Layout:
    model: Path
    data: int = 1
    tensor: int = 1
    ffn: int = 1
    dbo: bool = True
    # The batch sizes to capture, in requests; with none, the engine is eager.
    graphs: tuple = ()
    chip: str = "A2"
    dtype: str = "float32"
    connector: str = "P2P"
    timeout: float = 120
    batch_tokens: int = 320
    engine: dict = field(default_factory=dict)
    ffn_flags: tuple = ()


@dataclass(frozen=True)
class Request:
    prompt: list
    count: int
    rank: int = 0
    # Arrives once the workload has produced this many tokens; equal values arrive in one step.
    after: int = 0
    abort_after: int | None = None
    # What the prompt's placeholder stands for.
    image: Path | None = None


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    error: str | None = None


class _Engine:
    """The front end, in a process of its own."""

    def __init__(self, arguments):
        self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        self.data_parallel = arguments.get("data_parallel_size", 1) > 1
        self._submitted, submit = 0, self.llm.add_request

        async def counted(*args, **options):
            try:
                return await submit(*args, **options)
            finally:
                self._submitted += 1

        self.llm.add_request = counted

    async def rpc(self, method, *args):
        return await self.llm.collective_rpc(method, args=args)

    async def call(self, method):
        return await getattr(self.llm, method)()

    async def generate(self, requests):
        results = [Result() for _ in requests]
        tasks, self._submitted = [], 0
        for after in sorted({request.after for request in requests}):
            while sum(len(r.tokens) for r in results) < after and not all(t.done() for t in tasks):
                await asyncio.sleep(0.005)
            arriving = [
                pair for pair in zip(requests, results, strict=True) if pair[0].after == after
            ]
            if len(arriving) > 1:
                await self.llm.pause_generation(mode="keep", clear_cache=False)
            for pair in arriving:
                tasks.append(asyncio.create_task(self._one(*pair)))
                # Prompts are prepared in threads, and their order decides which steps they share.
                while self._submitted < len(tasks):
                    await asyncio.sleep(0.005)
            if len(arriving) > 1:
                # The engine takes its messages in order, so it has them all when it resumes.
                await self.llm.resume_generation()
        await asyncio.gather(*tasks)
        return results

    async def _one(self, request, result):
        name = uuid.uuid4().hex
        greedy = SamplingParams(
            temperature=0, max_tokens=request.count, ignore_eos=True, logprobs=0
        )
        rank = request.rank if self.data_parallel else None
        try:
            prompt = {"prompt_token_ids": request.prompt}
            if request.image:
                prompt["multi_modal_data"] = {"image": Image.open(request.image)}
            async for output in self.llm.generate(prompt, greedy, name, data_parallel_rank=rank):
                (choice,) = output.outputs
                result.tokens = list(choice.token_ids)
                result.logprobs = [
                    step[token].logprob
                    for token, step in zip(result.tokens, choice.logprobs, strict=True)
                ]
                if request.abort_after and len(result.tokens) >= request.abort_after:
                    await self.llm.abort(name)
                    return
        except Exception as error:
            result.error = type(error).__name__


def _serve_engine(arguments, pipe):
    async def serve():
        engine = _Engine(arguments)
        pipe.send("started")
        while call := await asyncio.to_thread(pipe.recv):
            pipe.send(await getattr(engine, call[0])(*call[1:]))
        engine.llm.shutdown()

    try:
        asyncio.new_event_loop().run_until_complete(serve())
    except Exception:
        # An ordinary exit would wait for the engine's processes.
        traceback.print_exc()
        return 1
    return 0


@contextlib.contextmanager
def on_chip(name):
    """Processes forked in this block have that chip. vllm-ascend settles its own at import."""
    soc = settings.CHIPS[name].device_name.lower()
    device_config.get_device_config.cache_clear()
    try:
        with (
            patch.dict(os.environ, {settings.CHIP_VARIABLE: name, "SOC_VERSION": soc}),
            patch.object(_build_info, "__soc_version__", soc),
        ):
            profile = hardware_profile.get_hardware_profile(device_config.get_ascend_device_type())
            with patch.object(hardware_profile, "_CURRENT_HARDWARE_PROFILE", profile):
                yield
    finally:
        device_config.get_device_config.cache_clear()


def _is_gone(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def assert_ends(*pids):
    """The bound only keeps a hang from stalling the suite."""
    give_up = time.monotonic() + 90
    while not all(map(_is_gone, pids)):
        assert time.monotonic() < give_up, [pid for pid in pids if not _is_gone(pid)]
        time.sleep(0.1)


def _graph_arguments(layout):
    if not (sizes := layout.graphs):
        return {}
    graphs = {
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": list(sizes),
    }
    return {"enforce_eager": False, "compilation_config": graphs}


class Processes:
    """Forked processes with a log each, all ended on leaving."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp())
        self._started = []

    def fork(self, name, variables, work, *args):
        def run():
            os.setpgid(0, 0)
            os.environ.update(variables)
            log = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log, 1)
            os.dup2(log, 2)
            sys.stdout, sys.stderr = (open(fd, "w", buffering=1) for fd in (1, 2))  # noqa: SIM115
            os._exit(work(*args) or 0)

        self._started.append(_fork.Process(target=run))
        self._started[-1].start()
        return self._started[-1]

    def start_engine(self, arguments, variables):
        self._pipe, theirs = _fork.Pipe()
        self.engine = self.fork("engine", variables, _serve_engine, arguments, theirs)
        theirs.close()

    def wait_until_started(self):
        self._reply()
        return self

    def log(self, name):
        return (self.folder / name).read_text()

    def first_error(self):
        """The engine's log from its first traceback on, since the later ones follow from it."""
        # Without the frames of torch's own calls and the lines that point, a deep one fits.
        noise = r".*/torch/nn/modules/module.*\n.*\n|.*\^\^\n"
        log = re.sub(f"(?m)^(?:{noise})", "", self.log("engine"))
        return log[log.find("Traceback") :][:24000] if "Traceback" in log else log[-6000:]

    def cause(self, name):
        lines = self.log(name).splitlines()
        return next(
            line.split(contract.FATAL_PREFIX)[1] for line in lines if contract.FATAL_PREFIX in line
        )

    def _reply(self):
        polls_since_fatal = 0
        while not self._pipe.poll(0.5):
            log = self.log("engine")
            # vLLM's front end never answers a call that its dead core was serving.
            polls_since_fatal += contract.FATAL_PREFIX in log
            assert self.engine.is_alive() and polls_since_fatal < 120, self.first_error()
        try:
            return self._pipe.recv()
        except EOFError:
            raise AssertionError(self.first_error()) from None

    def _call(self, *call):
        self._pipe.send(call)
        return self._reply()

    def generate(self, requests):
        return self._call("generate", requests)

    def rpc(self, method, *args):
        """Runs on every worker; answers with those of the first data-parallel rank."""
        return self._call("rpc", method, *args)

    def call(self, method):
        return self._call("call", method)

    def shut_down_engine(self):
        self._pipe.send(None)
        self.engine.join(60)

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        shutil.rmtree(self.folder)


def engine_arguments(model, **more):
    return {
        "model": str(model),
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 1024,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 320,
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
        **more,
    }


class Instance(Processes):
    def __init__(self, layout, worker="tests.engine.probe_worker.ProbeWorker", ffn_main=ffn.run):
        super().__init__()
        self.layout, self.port = layout, next(ports)
        attention = layout.data * layout.tensor
        variables = {
            contract.ATTENTION_RANKS: str(attention),
            contract.FFN_RANKS: str(layout.ffn),
            contract.FFN_HOSTS: "127.0.0.1",
            contract.AFD_CONNECTOR: layout.connector,
            contract.AFD_PORT: str(self.port),
            contract.AFD_METRICS_PORT: str(self.port + 20),
            contract.AFD_TIMEOUT: str(layout.timeout),
        }
        if layout.dbo:
            variables |= {contract.DBO_DECODE_THRESHOLD: "2", contract.DBO_PREFILL_THRESHOLD: "2"}
        arguments = engine_arguments(
            layout.model,
            worker_cls=worker,
            dtype=layout.dtype,
            max_num_batched_tokens=layout.batch_tokens,
            data_parallel_size=layout.data,
            tensor_parallel_size=layout.tensor,
            **_graph_arguments(layout),
        )
        # As pods do, each FFN rank has its own address. So A2s use RoCE, and A3s their superpod.
        own = [variables | {"HCCL_IF_IP": f"127.0.0.{2 + rank}"} for rank in range(layout.ffn)]
        with on_chip(layout.chip):
            self.ffn = [
                self.fork(f"ffn-{rank}", own[rank], ffn_main, self._ffn_flags(rank))
                for rank in range(layout.ffn)
            ]
            self.start_engine(arguments | layout.engine, variables)

    def metric(self, side, name, rank=0, **labels):
        """One value from a rank's metrics port."""
        port = self.port + {"attention": 20, "ffn": 40}[side] + rank
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        wanted = f"ais_afd_{name}", {"side": side, "rank": str(rank), **labels}
        (value,) = [s.value for f in families for s in f.samples if (s.name, s.labels) == wanted]
        return value

    def _ffn_flags(self, rank):
        layout = self.layout
        flags = [
            str(layout.model),
            f"--dtype={layout.dtype}",
            "--enforce-eager",
            "--max-model-len=1024",
            f"--max-num-seqs={16 * layout.data // layout.ffn}",
            f"--max-num-batched-tokens={layout.batch_tokens * layout.data // layout.ffn}",
            f"--port={self.port + 40 + rank}",
        ]
        if layout.ffn > 1:
            flags += [
                "--enable-expert-parallel",
                f"--data-parallel-size={layout.ffn}",
                f"--data-parallel-rank={rank}",
                "--data-parallel-address=127.0.0.1",
                f"--data-parallel-rpc-port={self.port + 60}",
            ]
        return [*flags, *layout.ffn_flags]
