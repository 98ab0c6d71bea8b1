"""How much of the ideal overlap DBO reaches: `aisctl sandbox run -- python -m benchmarks.dbo`.

Attention and the FFN each get one core. Rounds alternate DBO off and on in one
pair of processes. With busy times A and F of the unsplit step, the ideal
speed-up is (A + F) / max(A, F).
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"

from ascend_sandbox.supply import cache
from tests.engine.instance import Instance, Layout, Request

VOCABULARY = 512
# Sized so that a layer's attention and its MLP take about as long.
_MAKE_MODEL = f"""
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size={VOCABULARY}, hidden_size=768, intermediate_size=1408, num_hidden_layers=24,
    num_attention_heads=6, num_key_value_heads=6, max_position_embeddings=1024)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""


@dataclass(frozen=True)
class Round:
    """Seconds for each step."""

    step: float
    attention: float
    ffn: float
    tokens: list[list[int]]


def _model() -> Path:
    def build(folder: Path) -> None:
        subprocess.run([sys.executable, "-I", "-c", _MAKE_MODEL, folder], check=True)

    return cache.ensure(cache.root() / f"benchmark-model-{len(_MAKE_MODEL)}", build)


def _pin(pid: int, core: int) -> None:
    """Pin a started process and its children: with torch loaded, a fork undoes an earlier pin."""
    parent = psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        for thread in process.threads():
            # Start-up's threads may end meanwhile.
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})


def _ffn_busy_seconds(instance: Instance) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{instance.port + 40}/metrics") as response:
        lines = [line for line in response.read().decode().splitlines() if line[0] != "#"]
    values = {line.partition("{")[0]: float(line.split()[-1]) for line in lines}
    return values["ais_afd_step_seconds_total"] - values["ais_afd_wait_seconds_total"]


def _round(instance: Instance, requests: list[Request], *, split: bool) -> Round:
    instance.rpc("set_thresholds", *((2, 2) if split else ()))
    (before,), ffn_before = instance.rpc("read_metrics"), _ffn_busy_seconds(instance)
    results = instance.generate(requests)
    (after,), ffn_after = instance.rpc("read_metrics"), _ffn_busy_seconds(instance)
    spent = {name: after[name] - before[name] for name in after if name != "side"}
    steps = spent["split_steps" if split else "unsplit_steps"]
    assert steps == requests[0].count == spent["split_steps"] + spent["unsplit_steps"], spent
    return Round(
        step=spent["step_seconds"] / steps,
        attention=(spent["step_seconds"] - spent["wait_seconds"]) / steps,
        ffn=(ffn_after - ffn_before) / steps,
        tokens=[result.tokens for result in results],
    )


def _compare(instance: Instance, name: str, requests: list[Request], rounds: int) -> None:
    pairs = [
        (_round(instance, requests, split=False), _round(instance, requests, split=True))
        for _ in range(rounds + 1)
    ][1:]
    assert all(whole.tokens == halved.tokens for whole, halved in pairs)
    gains = [whole.step / halved.step for whole, halved in pairs]
    ideals = [(whole.attention + whole.ffn) / max(whole.attention, whole.ffn) for whole, _ in pairs]
    gain, ideal = statistics.median(gains), statistics.median(ideals)
    print(
        f"{name}: {gain:.2f}x ({min(gains):.2f}-{max(gains):.2f}) of an ideal {ideal:.2f}x: "
        f"{gain / ideal:.0%}"
    )
    for mode, side in (("unsplit", 0), ("split", 1)):
        step, attention, ffn = (
            1000 * statistics.median(getattr(pair[side], field) for pair in pairs)
            for field in ("step", "attention", "ffn")
        )
        print(
            f"  {mode:8} step {step:.0f} ms, attention busy {attention:.0f} ms, FFN busy "
            f"{ffn:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    rounds = parser.parse_args().rounds
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    pick = random.Random(0)

    def requests(count: int, length: int, answer: int) -> list[Request]:
        return [Request(pick.choices(range(3, VOCABULARY), k=length), answer) for _ in range(count)]

    engine = {"enable_prefix_caching": False, "max_num_seqs": 32, "kv_cache_memory_bytes": 1 << 30}
    with Instance(Layout(_model(), batch_tokens=1024, engine=engine)) as instance:
        instance.wait_until_started()
        _pin(instance.engine.pid, cores[0])
        _pin(instance.ffn[0].pid, cores[1])
        print(f"Emulated NPU, 1A1F, medians of {rounds} alternating rounds")
        _compare(instance, "Prefill, 8 prompts of 128 tokens", requests(8, 128, 1), rounds)
        # A prompt of one token makes every step a one-token step.
        _compare(instance, "Decode, 32 requests", requests(32, 1, 4), rounds)


if __name__ == "__main__":
    main()
