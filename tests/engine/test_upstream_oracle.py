"""What admission accepts, vLLM and vllm-ascend accept, and change no setting of it.

Each rendered command goes through the release's own parser and configuration checks, without the
emulator's substitutions. ORACLE_SPECS sets how many random specs each chip gets, ORACLE_SEED
which ones, and ORACLE_CHIPS the chips.
"""

import functools
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path[:0] = [str(ROOT / "operator"), str(ROOT)]

from ascend_operator.api.spec import Spec  # noqa: E402
from ascend_operator.engines import args, profile  # noqa: E402
from ascend_operator.plan import hccl  # noqa: E402
from ascend_runtime import contract, pins  # noqa: E402
from scripts import engine_facts  # noqa: E402
from tests.support import releases, shapes  # noqa: E402
from tests.support.marks import extended  # noqa: E402
from tests.unit.plan import random_specs, services  # noqa: E402

SPECS = int(os.environ.get("ORACLE_SPECS", "15"))
SEED = int(os.environ.get("ORACLE_SEED", "0"))
CHIPS = os.environ.get("ORACLE_CHIPS", "A2,A3").split(",")
# Later releases' configuration checks take the chip from this.
SOC_VERSIONS = {"A2": "ascend910b1", "A3": "ascend910_9391", "A5": "ascend950dt_9582"}
# What each fork would otherwise spend most of its time importing.
LATE_IMPORTS = {pins.VLLM_ASCEND: ["vllm_ascend.patch.worker", "ascend_runtime.afd.ffn"]}
PARTS = ("model", "cache", "scheduler", "parallel", "load")


def _spec(model, decode, **more):
    return {
        "accelerator": "A2",
        "model": {"uri": f"pvc://models/{model}"},
        "decode": decode,
        **more,
    }


# Admission refuses these. The oracle must object too, in these words, or it proves nothing.
PLANTED = {
    "divisible by tensor": _spec("Qwen2.5-VL-7B-Instruct", {"parallelism": {"tensor": 8}}),
    "block_size is 128, not 16": _spec("Qwen3-8B", {"args": ["--block-size=16"]}),
    "enable_dbo is False": _spec("Qwen3-8B", {"args": ["--enable-dbo"]}),
    "Non-MoE": _spec("Qwen3-8B", {"parallelism": {"data": 2}}),
}
PLANTED_FOR_ONE = {
    "0.23.0.post1": {
        "Unsupported connector": _spec("Qwen3-8B", {}, prefill={}, kvTransfer={"mode": "D2H"}),
        "Flash Comm": _spec("Qwen3-8B", {"args": ["--additional-config.enable_flashcomm1=true"]}),
    },
    "0.30.0rc2": {
        "fuse_muls_add": _spec("Qwen3-8B", {"args": ["--additional-config.fuse_muls_add=true"]}),
        "C8 KV cache": _spec("Qwen3-32B-W8A8C8", {}, prefill={}),
        "multiples of tp_size": _spec(
            "Qwen3-30B-A3B",
            {
                "parallelism": {"tensor": 8, "expert": True},
                "args": ["--max-num-seqs=4", "--additional-config.enable_shared_expert_dp=true"],
            },
        ),
    },
    "0.35.0rc1": {
        "dynamic_eplb is ignored": _spec(
            "Qwen3-30B-A3B", {"args": ["--additional-config.eplb_config.dynamic_eplb=true"]}
        ),
        "GQA/MQA": _spec("Qwen3-30B-A3B", {"parallelism": {"tensor": 8, "decodeContext": 2}}),
    },
}
# What the operator renders for fields that neither an example nor a random spec has.
FEATURES = [
    # Over RoCE the operator chooses these graphs' sizes.
    _spec("Qwen3-8B", {"graphMode": "FullDecodeOnly"}, ffn={}),
    _spec("Qwen3-8B", {}, prefill={}, kvPool={"memoryGiPerDevice": 1}),
    _spec("Qwen3-8B", {"maxLength": 8192}, prefill={"maxLength": 4096})
    | {"model": {"uri": "pvc://models/Qwen3-8B", "adapters": [{"name": "a", "uri": "pvc://a/b"}]}},
]


def _on(release, spec):
    return spec | {"runtime": spec.get("runtime", {}) | {"release": release}}


def _planted(release):
    planted = PLANTED | PLANTED_FOR_ONE[release]
    return {words: _on(release, spec) for words, spec in planted.items()}


def _examples(release):
    """The pin must take them all. Another release gets those that admission accepts for it."""
    written = [document["spec"] for document in services.published().values()]
    specs = [_on(release, spec) for spec in (*written, *FEATURES)]
    return [spec for spec in specs if release == pins.VLLM_ASCEND or services.judge(spec).accepted]


def _model_folder(spec, uri, parent):
    quantised = spec.model.quantization == "ascend" and uri == spec.model.uri
    folder = shapes.write(shapes.name_in(uri), Path(parent, str(quantised)))
    if quantised:
        (folder / "quant_model_description.json").write_text('{"model_quant_type": "W8A8_DYNAMIC"}')
    return folder


def _processes(spec, folder):
    """The last process of each role, and its first where a rank spans pods."""
    places = {"/models/main": spec.model.uri, "/models/draft": spec.model.draft_uri}
    # On another release, an FFN role and its decode run the plugin of that release's own image.
    has_other_plugin = spec.ffn and spec.runtime.release != pins.VLLM_ASCEND
    for role in spec.engines().keys() & {"prefill"} if has_other_plugin else spec.engines():
        pods = services.pods(spec, role=role)
        spans = "--headless" in services.container_of(pods[-1])["args"]
        for pod in (pods[0], pods[-1]) if spans else pods[-1:]:
            process = services.launched(pod)[-1]
            command = json.dumps(process.command)
            for mount, uri in ((mount, uri) for mount, uri in places.items() if uri):
                inside = f"{mount}/{shapes.name_in(uri)}"
                command = command.replace(inside, str(_model_folder(spec, uri, folder)))
            held = ",".join(map(str, range(services.devices_of(pod))))
            yield role, json.loads(command), {**process.environment, "ASCEND_VISIBLE_DEVICES": held}


_server = functools.cache(engine_facts.serve_parser)


def _configure(role, command):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    if role == "ffn":
        from ascend_runtime.afd import ffn

        return ffn.configure(command[len(contract.FFN_COMMAND) :])[0]
    serve, parser = _server()
    parsed = parser.parse_args(command[2:])
    serve.validate(parsed)
    parsed.model = parsed.model_tag
    arguments = AsyncEngineArgs.from_cli_args(parsed)
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, parsed.headless)


def _leaves(wanted, actual, path=""):
    for key, value in wanted.items():
        found = getattr(actual, key, None)
        if isinstance(value, dict) and found is not None and not isinstance(found, dict):
            yield from _leaves(value, found, f"{path}{key}.")
        elif hasattr(actual, key):
            yield f"{path}{key}", value, found
        elif path.startswith("eplb_config"):  # The one section that drops unknown keys.
            yield f"{path}{key}", value, "ignored"


def _settings(spec, known, role, command, config):
    """Each setting's name, the value that was asked for, and the engine's."""
    from vllm_ascend.ascend_config import get_ascend_config

    first_flag = (len(contract.FFN_COMMAND) if role == "ffn" else 2) + 1
    given = args.settings(command[first_flag:], known)
    plain = {flag[2:].replace("-", "_"): value for flag, value in given.items()}
    plain["cache_dtype"] = plain.get("kv_cache_dtype", "auto")
    # 0.23 spells out what "auto" means for a model with sparse attention.
    if plain["cache_dtype"] == "auto" and config.cache_config.cache_dtype != "auto":
        plain["cache_dtype"] = plain.get("dtype", "bfloat16")
    plain["policy"] = plain.get("scheduling_policy", "fcfs")
    plain["served_model_name"] = plain.get("served_model_name", [config.model_config.model])[0]
    plain["dtype"] = f"torch.{plain.get('dtype', 'bfloat16')}"
    sizes = spec.engines()[role].parallelism
    plain |= {
        "data_parallel_size": sizes.data,
        "tensor_parallel_size": sizes.tensor,
        "pipeline_parallel_size": sizes.pipeline,
        "prefill_context_parallel_size": sizes.prefill_context,
        "decode_context_parallel_size": sizes.decode_context,
        "enable_expert_parallel": sizes.expert,
    }
    media = {name: plain.pop(name) for name in list(plain) if name.startswith("mm_")}
    yield from _leaves(media, config.model_config.multimodal_config)
    for kind, most in plain.pop("limit_mm_per_prompt", {}).items():
        found = config.model_config.multimodal_config.get_limit_per_prompt(kind)
        yield f"limit_mm_per_prompt.{kind}", most, found
    for part in PARTS:
        yield from _leaves(plain, getattr(config, f"{part}_config"))
    graphs = "NONE" if role == "ffn" or spec.graph_mode(role) == "Eager" else "FULL_DECODE_ONLY"
    yield "cudagraph_mode", graphs, config.compilation_config.cudagraph_mode.name
    # A release that has only V2 has no such property.
    on_v2 = getattr(config, "use_v2_model_runner", True)
    yield "model runner V2", known.runner(spec.model_runner) == "V2", on_v2
    yield from _leaves(plain.get("kv_transfer_config", {}), config.kv_transfer_config)
    yield from _leaves(plain.get("attention_config", {}), config.attention_config)
    if drafting := plain.get("speculative_config"):
        tokens = config.speculative_config.num_speculative_tokens
        yield "num_speculative_tokens", drafting["num_speculative_tokens"], tokens
    options, ascend = plain.get("additional_config", {}), get_ascend_config()
    if options.get("enable_fused_mc2") == 2:
        # The engine notes that MegaMoe is wanted, and then stores 1.
        options = options | {"enable_fused_mc2": 1}
    for holder in (ascend, getattr(ascend, "scheduler_config", None)):
        yield from _leaves(options, holder)
    if options.get("enable_flashcomm1") and not known.behaviour.flashcomm_insists:
        yield "enable_flashcomm1", True, config.parallel_config.use_sequence_parallel_moe


def _mc2_rows(config):
    from vllm_ascend import ascend_forward_context as ascend

    sequences, tensor = (
        config.scheduler_config.max_num_seqs,
        config.parallel_config.tensor_parallel_size,
    )
    ascend.set_mc2_tokens_capacity(config, sequences, config.uniform_decode_query_len)
    return ascend.get_standard_mc2_capacity(tensor) // tensor


def _objections(service, warned, role, command, variables):
    os.environ.update(variables)
    spec, config = service.spec, _configure(role, command)
    if service.release == pins.VLLM_ASCEND and hccl.mc2_of(service, service.roles[role]):
        planned, rows = hccl.mc2_rows(service, service.roles[role]), _mc2_rows(config)
        assert rows <= planned, f"MC2 gets {rows} rows, and its buffer is for {planned}"
    if spec.ffn and role != "prefill":
        from ascend_runtime.afd import engine_config

        engine_config.check_supported(config)
    known = profile.named(spec.runtime.release)
    return [
        f"{name} is {actual}, not {wanted}"
        for name, wanted, actual in _settings(spec, known, role, command, config)
        if actual != wanted and str(actual) != str(wanted) and f"{name} has no effect" not in warned
    ]


def _in_fork(work, *arguments):
    """vllm-ascend keeps its configuration in globals."""
    with tempfile.TemporaryFile("w+") as answer:
        if (child := os.fork()) == 0:
            try:
                found = work(*arguments)
            except BaseException as failure:
                found = [f"{type(failure).__name__}: {str(failure)[:400]}"]
            json.dump(found, answer)
            answer.flush()
            os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0)
        return json.load(answer)


def _tokenizer(**_model):
    """A reasoning parser looks its markers up while the engine is configured."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ("?", "<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>")
    words += ("<mm:think>", "</mm:think>")
    vocabulary = models.WordLevel({word: number for number, word in enumerate(words)}, "?")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary))


def _chip():
    from vllm_ascend import utils

    if hasattr(utils, "get_ascend_device_type"):
        return utils.get_ascend_device_type().name
    from vllm_ascend.device.device_config import get_ascend_device_type

    return get_ascend_device_type().name


def _warm_up(specs, release, chip):
    importlib.import_module("torch")  # It installs the emulator.
    # 0.23 takes its chip from this alone, which each chip's build would have written.
    sys.modules["vllm_ascend._build_info"].__device_type__ = chip
    from vllm.config import reasoning
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import ModelRegistry, registry

    _server()
    assert importlib.metadata.version("vllm-ascend") == release
    assert _chip() == chip
    for name in LATE_IMPORTS.get(release, ()):
        importlib.import_module(name)
    reasoning.cached_tokenizer_from_config = _tokenizer
    EngineArgs.create_engine_config = EngineArgs.create_engine_config.__wrapped__
    # vLLM would start an interpreter to import each model class.
    registry._run_in_subprocess = lambda inspect: inspect()
    ModelRegistry._try_inspect_model_cls("DeepSeekMTPModel")
    for name in {shapes.name_in(spec["model"]["uri"]) for spec in specs}:
        ModelRegistry._try_inspect_model_cls(shapes.SHAPES[name]["architectures"][0])


def _examine(release, chip):
    groups = {
        "examples": [spec for spec in _examples(release) if spec["accelerator"] == chip],
        "random": random_specs.accepted(f"{SEED} {chip}", SPECS, chip, release),
        "planted": list(_planted(release).values()) if chip == "A2" else [],
    }
    _warm_up([spec for specs in groups.values() for spec in specs], release, chip)
    with tempfile.TemporaryDirectory() as folder:

        def examined(raw):
            spec, verdict = Spec.model_validate(raw), services.judge(raw)
            warned = " ".join(map(str, verdict.warnings))
            objections = [
                f"{process[0]}: {objection}"
                for process in _processes(spec, folder)
                for objection in _in_fork(_objections, verdict.service, warned, *process)
            ]
            return {"spec": raw, "objections": objections}

        return {name: list(map(examined, specs)) for name, specs in groups.items()}


@pytest.fixture(
    scope="module",
    params=[pins.VLLM_ASCEND, *(pytest.param(name, marks=extended) for name in releases.OTHERS)],
)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def results(release, tmp_path_factory):
    """One process for each chip, since vllm-ascend fixes the chip when it is imported."""
    folder, running = tmp_path_factory.mktemp("oracle"), {}
    for chip in CHIPS:
        variables = os.environ | releases.variables(release)
        variables |= {"SOC_VERSION": SOC_VERSIONS[chip], "HF_HUB_OFFLINE": "1"}
        variables["ASCEND_SANDBOX_CHIP"] = "A3" if chip == "A3" else "A2"
        # The suite sets these for its own engines. Here only a rendered pod may.
        for name in ("VLLM_USE_V2_MODEL_RUNNER", "VLLM_USE_BREAKABLE_CUDAGRAPH"):
            variables.pop(name, None)
        with (folder / f"{chip}.log").open("w") as log:
            command = [sys.executable, __file__, release, chip, folder / chip]
            # 0.35 makes folders where it is started.
            running[chip] = subprocess.Popen(
                command, env=variables, cwd=folder, stdout=log, stderr=log
            )
    try:
        for chip, process in running.items():
            assert process.wait() == 0, (folder / f"{chip}.log").read_text()[-4000:]
    finally:
        for process in running.values():
            process.kill()
    return {chip: json.loads((folder / chip).read_text()) for chip in CHIPS}


def _objected(results, group):
    found = [result for chip in results.values() for result in chip[group]]
    return len(found), "\n".join(json.dumps(result) for result in found if result["objections"])


def test_the_engine_takes_every_example_unchanged(release, results):
    count, objected = _objected(results, "examples")
    assert not objected, objected
    assert count == sum(spec["accelerator"] in CHIPS for spec in _examples(release)) > 0


def test_the_engine_takes_random_accepted_specs_unchanged(results):
    count, objected = _objected(results, "random")
    assert not objected, objected
    assert count == SPECS * len(CHIPS)


def test_the_oracle_objects_to_what_admission_refuses(release, results):
    for words, result in zip(_planted(release), results["A2"]["planted"], strict=True):
        assert not services.judge(result["spec"]).accepted
        assert words in " ".join(result["objections"]), result


def test_the_stored_profile_is_the_engines(release, results):
    stored = (profile.FOLDER / f"{release}.json").read_text()
    assert results["A2"]["profile"] == stored, "Run make generate"


if __name__ == "__main__":
    its_release, its_chip, output = sys.argv[1:]
    report = _examine(its_release, its_chip)
    if its_chip == "A2":
        report["profile"] = _in_fork(lambda: engine_facts.text(engine_facts.collect()))
    Path(output).write_text(json.dumps(report))
