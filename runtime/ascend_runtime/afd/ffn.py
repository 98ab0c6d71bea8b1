"""One FFN rank: `python -m ascend_runtime.afd.ffn MODEL [vllm serve flags]`."""

import os
import signal
import sys
import traceback
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ascend_runtime import fatal
from ascend_runtime.afd import engine_config, metrics
from ascend_runtime.afd.ffn_layers import FfnLayers
from ascend_runtime.afd.ffn_session import FfnSession
from ascend_runtime.afd.settings import AfdError, Settings


def configure(argv: list[str]) -> tuple[VllmConfig, int]:
    """Return the engine configuration and the HTTP port that these arguments give."""
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="ffn"))
    parser.add_argument("model_tag")
    parser.add_argument("--port", type=int, required=True, help="serves /health and /metrics")
    parsed = parser.parse_args(argv)
    parsed.model, parsed.skip_tokenizer_init = parsed.model_tag, True
    parsed.language_model_only = True  # Images and sounds are encoded beside attention.
    if parsed.data_parallel_size > 1:
        # With no engine to coordinate them, ranks meet as vLLM's offline data parallelism does.
        os.environ.update(
            VLLM_DP_SIZE=str(parsed.data_parallel_size),
            VLLM_DP_RANK=str(parsed.data_parallel_rank),
            VLLM_DP_RANK_LOCAL="0",
            VLLM_DP_MASTER_IP=parsed.data_parallel_address,
            VLLM_DP_MASTER_PORT=str(parsed.data_parallel_rpc_port),
        )
        parsed.data_parallel_size, parsed.data_parallel_rank = 1, None
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config(), parsed.port


def run(argv: list[str]) -> int:
    """Serve until attention stops or a signal comes, and return the exit status."""
    session: FfnSession | None = None
    stopping = False

    def stop(*_signal: Any) -> None:
        nonlocal stopping
        stopping = True
        if session is None or not session.is_serving:
            os._exit(0)
        session.stop_soon()

    def on_failure(cause: str) -> None:
        # Peers that are stopping with us may break off a step; that is no fault.
        os._exit(0) if stopping else fatal.end_process(cause)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    try:
        config, port = configure(argv)
        engine_config.check_supported(config)
        settings, parallel = Settings.from_environment(), config.parallel_config
        if (parallel.data_parallel_size, parallel.tensor_parallel_size) != (settings.ffn_ranks, 1):
            raise AfdError(f"The FFN role needs data size {settings.ffn_ranks} and tensor size 1.")
    except AfdError as error:
        fatal.report(str(error))
        return 1
    hello = engine_config.hello(config, settings, parallel.data_parallel_rank)
    rank = session = FfnSession(settings, hello, on_failure)
    metrics.serve(rank.metrics, port, lambda: rank.is_serving)
    try:
        rank.handshake()
        with rank.control.reporting():
            layers = FfnLayers(config, rank.metrics)
            layers.warm_up()
            graph_rows = layers.most_rows_in_a_graph()
        rank.open(engine_config.rows(config, len(layers.mlps), layers.device), graph_rows)
        layers.bind_cpus()
        with torch.inference_mode():
            rank.serve(layers)
    except AfdError:
        traceback.print_exc()
        return 1
    finally:
        rank.close()
    if not stopping:
        fatal.report("Attention has stopped")
    return 0


if __name__ == "__main__":
    # Skips interpreter teardown, where collectives whose peers have left can hang.
    code = run(sys.argv[1:])
    sys.stdout.flush()
    os._exit(code)
