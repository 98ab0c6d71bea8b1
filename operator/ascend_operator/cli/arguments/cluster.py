"""The commands that work on the current cluster."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from functools import partial
from typing import Any

from ascend_operator.cli import options, terminal
from ascend_operator.cli.arguments import call
from ascend_operator.engines.connectors import FFN_CONNECTORS


def add_command(commands: Any, name: str, summary: str, module: str = "") -> ArgumentParser:
    """A command whose work is `run` in a module, by default the one of its name."""
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("-n", "--namespace", help="default: the current context's")
    parser.add_argument("--kubeconfig")
    parser.set_defaults(run=partial(call, f"{module or name}:run"))
    return parser


def _add_qualify(commands: Any) -> None:
    summary = "Check the cluster's NPUs, and write a report"
    add = add_command(commands, "qualify", summary).add_argument
    for flag, choices in (
        ("--steps", ("operators", "transfer", "dbo", "graphs", "gsm8k")),
        ("--modes", ("D2D", "D2H", "Pool")),
        ("--connectors", tuple(FFN_CONNECTORS)),
        ("--layouts", ("1A1F", "DP2", "TP2")),
    ):
        add(flag, nargs="+", choices=choices, help="default: all")
    add("--pool", help="default: the first of a3, a2, a5, 310p and the chart's that has a node")
    add("--image", help="the engine image; default: the chart's")
    add("--model", metavar="URI", help="a mixture-of-experts model; default: DeepSeek-V2-Lite")
    add("--image-model", metavar="URI", help="default: Qwen2.5-VL-7B-Instruct")
    add("--trust-remote-code", action="store_true", help="for the models that you name")
    add("--gsm8k", metavar="SOURCE", help="a JSON Lines or Parquet file, or hf://org/name[/file]")
    add("--questions", type=int, help="how many of GSM8K to ask; default: 500")
    add("--min-accuracy", type=float, help="the least share of right answers; default: 0.25")
    add("--time-every-case", action="store_true", help="on emulated nodes too")
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="for each pod or service")
    add("--report", default="qualify-report", metavar="STEM", help="writes STEM.md and STEM.json")
    add("--operator-namespace", help="default: look in all")


def _above_zero(text: str) -> float:
    if not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,6}", text) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not a number above 0, such as 0.5 or 2")
    return float(text)


def _add_bench(commands: Any) -> None:
    summary = "Measure a service with vLLM's benchmark, from a pod without NPUs"
    parser = add_command(commands, "bench", summary, "bench.command")
    source, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    source.add_argument("name", nargs="?", metavar="NAME")
    options.takes_files(source.add_argument("--load", metavar="F", help="show a saved run instead"))
    count: dict[str, Any] = {"type": options.count, "metavar": "N"}
    add("--concurrency", nargs="+", help="default: 1 4 16, or with a target a search", **count)
    add("--input-tokens", help="in each prompt; default: 1024, or 256 to embed", **count)
    add("--output-tokens", help="in each answer; default: 128", **count)
    add("--requests", help="at each concurrency; default: 4 times it, and at least 8", **count)
    trace = "replay a trace of Mooncake's format instead; --requests takes its first N"
    options.takes_files(add("--trace", metavar="FILE", help=trace))
    add("--speed", type=_above_zero, help="of the replay, as 2 for twice as fast; default: 1")
    add("--seed", help="of the random prompts; default: a new one, to miss the cache", **count)
    target: dict[str, Any] = {"type": _above_zero, "metavar": "S"}
    add("--first-token-seconds", help="a target for TTFT's 99th percentile", **target)
    add("--token-seconds", help="the same for each further token", **target)
    add("--request-seconds", help="the same for a whole request", **target)
    add("--timeout", type=options.seconds, default="2h", help="for the whole run; default: 2h")
    options.takes_files(add("--save", metavar="F", help="write the run as JSON"))
    options.takes_files(add("--compare", metavar="F", help="a saved run to compare with"))
    options.takes_files(add("--plot", metavar="F", help="write charts as SVG"))
    terminal.add_output_option(parser)


def _add_cache(commands: Any) -> None:
    parser = add_command(commands, "cache", "List a model cache, or remove what nothing uses")
    add = parser.add_argument
    add("action", choices=("list", "prune"))
    place = parser.add_mutually_exclusive_group(required=True).add_argument
    place("--claim", metavar="NAME", help="a claim of the namespace")
    place("--host-path", metavar="PATH", help="a folder of the nodes")
    add("--node", nargs="+", metavar="NAME", help="for --host-path; default: all with NPUs")
    add("--history", action="store_true", help="also prune what only a rollback would use")
    add("--user", type=options.count, metavar="UID", help="who owns the files; default: root")
    add("--timeout", type=options.seconds, default="10m", help="for each pod; default: 10m")
    add("--operator-namespace", help="default: look in all")
    terminal.add_output_option(parser)


def add_commands(commands: Any) -> None:
    """Add every command that needs a cluster."""

    def on_service(name: str, summary: str) -> ArgumentParser:
        parser = add_command(commands, name, summary)
        parser.add_argument("name", metavar="NAME")
        return parser

    terminal.add_output_option(
        on_service("status", "Show a service's instances, pods and failures")
    )
    diff = add_command(commands, "diff", "Show what applying a manifest would restart, and why")
    options.takes_files(diff.add_argument("file", help="a manifest, or - for standard input"))
    wait = on_service("wait", "Wait until the latest spec serves. Exits 1 on a refusal or a stall")
    wait.add_argument("--timeout", type=options.seconds, help="such as 30m; default: no limit")

    targets = "prefill, decode, ffn, router or an instance such as decode-0; default: all"
    logs = on_service("logs", "Print the logs of a service, a role or an instance")
    logs.add_argument("target", nargs="?", metavar="TARGET", help=targets)
    logs.add_argument("--tail", type=options.count, metavar="N", help="only each pod's last lines")
    add = logs.add_mutually_exclusive_group().add_argument
    add("-f", "--follow", action="store_true", help="go on, also with pods that start later")
    add("-p", "--previous", action="store_true", help="what was kept of the last failure")
    restart = on_service("restart", "Restart an instance, a role, the routers or the whole service")
    restart.add_argument("target", nargs="?", metavar="TARGET", help=targets)

    history = on_service("history", "List a service's revisions")
    history.add_argument("--revision", type=options.count, metavar="N", help="print its manifest")
    terminal.add_output_option(history)
    add = on_service("rollback", "Go back to an earlier revision").add_argument
    add("--to-revision", type=options.count, metavar="N", help="default: the previous one")
    add("--dry-run", action="store_true", help="only say what would restart")
    _add_bench(commands)
    _add_cache(commands)
    _add_qualify(commands)
    summary = "Check a cluster, and print the Helm values that fit it"
    terminal.add_output_option(add_command(commands, "doctor", summary, "doctor.command"))
