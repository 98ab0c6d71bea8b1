"""Scripts in the manner of vllm-ascend's tutorials, through `aisctl import`."""

import json

import pytest
import yaml

from ascend_operator.cli.manifests import drafts
from ascend_operator.engines import args, profile
from tests.support import shapes

NETWORK = """\
#!/bin/sh
nic_name="enp0"  # see ifconfig
local_ip=$(hostname -I | cut -d' ' -f1)
export HCCL_IF_IP=$local_ip
export GLOO_SOCKET_IFNAME=$nic_name HCCL_SOCKET_IFNAME=$nic_name
export LD_PRELOAD=/usr/lib/libjemalloc.so.2:$LD_PRELOAD
export OMP_NUM_THREADS=10
sysctl -w vm.swappiness=0
"""
# As launch_online_dp.py calls it, once for each rank of a node.
TEMPLATE = """\
export HCCL_BUFFSIZE=BUFFER
export ASCEND_RT_VISIBLE_DEVICES=$1
vllm serve /weights/DeepSeek-R1-W8A8 \\
  --host 0.0.0.0 --port $2 \\
  --data-parallel-size $3 --data-parallel-rank $4 \\
  --data-parallel-address $5 --data-parallel-rpc-port $6 \\
  --tensor-parallel-size $7 --enable-expert-parallel \\
  --served-model-name r1 --quantization ascend --trust-remote-code \\
  --speculative-config '{"num_speculative_tokens": 1, "method": "deepseek_mtp"}' \\
  OWN \\
  --kv-transfer-config \\
  '{"kv_connector": "MooncakeConnectorV1", "kv_role": "ROLE", "kv_port": '$KV_PORT',
    "kv_connector_extra_config": {"use_ascend_direct": true,
      "prefill": {"dp_size": 2, "tp_size": 8}, "decode": {"dp_size": 32, "tp_size": 1}}}'
"""


def template(role, buffer, own):
    return NETWORK + TEMPLATE.replace("ROLE", role).replace("BUFFER", buffer).replace("OWN", own)


PREFILL = template("kv_producer", "256", "--max-model-len 16k --max-num-seqs 8 --enforce-eager")
DECODE = template(
    "kv_consumer",
    "600",
    "--max-model-len 40000 --max-num-seqs 40 --compilation-config "
    """'{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2, 80]}'""",
)


@pytest.fixture
def imported(command, tmp_path):
    def run(*scripts, options=()):
        paths = [tmp_path / f"node{number}.sh" for number in range(len(scripts))]
        for path, script in zip(paths, scripts, strict=True):
            path.write_text(script)
        status, output, remarks = command("import", *paths, "--accelerator=A3", *options)
        (tmp_path / "service.yaml").write_text(output)
        return (
            status,
            output and yaml.safe_load(output)["spec"],
            remarks.replace(f"{tmp_path}/", ""),
        )

    return run


def test_a_script_for_each_node_renders_the_same_engine_settings(imported, command, tmp_path):
    model = ("--model-config", shapes.write("DeepSeek-R1-W8A8", tmp_path))
    status, spec, remarks = imported(DECODE, PREFILL, DECODE, PREFILL, options=model)
    assert status == 0, remarks
    assert (spec["prefill"]["replicas"], "replicas" in spec["decode"]) == (2, False)
    for named in ("--port", "kv_port", "HCCL_IF_IP", "LD_PRELOAD=/usr/lib/", "sysctl (line 8)"):
        assert named in remarks
    made = yaml.safe_load_all(command("render", tmp_path / "service.yaml", *model)[1])
    pods = [item for item in made if item["kind"] == "Pod"]
    assert len(pods) == 4
    shared = {
        "--enable-expert-parallel": True,
        "--served-model-name": ["r1"],
        "--quantization": "ascend",
        "--trust-remote-code": True,
        "--speculative-config": {"num_speculative_tokens": 1, "method": "deepseek_mtp"},
    }
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2, 80]}
    own = {
        "prefill": (2, 8, 16000, 8, True, None, "256", "kv_producer"),
        "decode": (32, 1, 40000, 40, None, graphs, "600", "kv_consumer"),
    }
    flags = ("data-parallel-size", "tensor-parallel-size", "max-model-len", "max-num-seqs")
    flags += ("enforce-eager", "compilation-config")
    for pod in pods:
        (container,) = pod["spec"]["containers"]
        settings = args.settings(container["args"][3:], profile.named())
        variables = {item["name"]: item.get("value") for item in container["env"]}
        kv = settings["--kv-transfer-config"]
        found = (
            *(settings.get(f"--{f}") for f in flags),
            variables["HCCL_BUFFSIZE"],
            kv["kv_role"],
        )
        assert found == own[variables["AIS_ROLE"]]
        assert shared.items() <= settings.items()
        assert variables["OMP_NUM_THREADS"] == "10"
        assert kv["kv_connector_extra_config"] == {
            "use_ascend_direct": True,
            "prefill": {"dp_size": 2, "tp_size": 8},
            "decode": {"dp_size": 32, "tp_size": 1},
        }


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve Qwen/Qwen3-8B --tensor-parallel-size 2 --max-model-len 8192 --max-num-seqs 4 "
        """--compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'""",
        "vllm serve Qwen/Qwen3-8B -tp 2 --max_model_len=8K --max_num_seqs 4 "
        "-cc.cudagraph_mode=FULL_DECODE_ONLY --dtype auto",
        "python3 -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-8B --tensor-parallel-s=2 "
        "--max-model-len 8192 --max-num-seqs=4 "
        "--compilation_config.cudagraph_mode full_decode_only",
    ],
)
def test_every_spelling_gives_the_same_manifest(imported, line):
    assert imported(line)[:2] == (
        0,
        {
            "accelerator": "A3",
            "model": {
                "uri": "hf://Qwen/Qwen3-8B",
                "servedName": "Qwen/Qwen3-8B",
                "maxLength": 8192,
            },
            "decode": {
                "parallelism": {"tensor": 2},
                "graphMode": "FullDecodeOnly",
                "args": ["--max-num-seqs=4"],
            },
        },
    )


def test_a_headless_node_joins_its_leaders_instance(imported):
    shared = "vllm serve /m -dp 4 -dpl 2 -tp 8 -ep --data-parallel-address $node0"
    joins = f"{shared} --headless --data-parallel-start-rank 2"
    status, spec, remarks = imported(f"{shared} --reasoning-parser qwen3", joins)
    assert (status, spec["model"]["uri"]) == (0, "hostpath:///m")
    assert spec["decode"] == {
        "parallelism": {"data": 4, "tensor": 8, "expert": True},
        "args": ["--reasoning-parser=qwen3"],
    }
    assert "node0.sh, line 1: not every command has these" in remarks
    assert imported(shared, joins, shared, joins)[1]["decode"]["replicas"] == 2


def test_further_weights_become_uris(imported):
    script = (
        "export VLLM_USE_MODELSCOPE=true\n"
        "vllm serve Qwen/Qwen3-8B --revision v1 --enable-lora --lora-modules sql=/lora/sql "
        "--speculative-config "
        """'{"method": "eagle3", "model": "/d", "num_speculative_tokens": 2}'"""
    )
    spec = imported(script)[1]
    assert spec["model"] == {
        "uri": "modelscope://Qwen/Qwen3-8B@v1",
        "servedName": "Qwen/Qwen3-8B",
        "draftUri": "hostpath:///d",
        "adapters": [{"name": "sql", "uri": "hostpath:///lora/sql"}],
    }
    assert spec["decode"] == {
        "args": ['--speculative-config={"method": "eagle3", "num_speculative_tokens": 2}']
    }
    model = imported(script, options=("--model=pvc://a/b", "--draft-model=pvc://a/c"))[1]["model"]
    assert (model["uri"], model["draftUri"]) == ("pvc://a/b", "pvc://a/c")


def test_afd_plugins_scripts_become_an_ffn_role(imported):
    def script(role, more):
        afd = json.dumps({"afd": {"role": role, "connector": "CAMP2pAFDConnector", "port": 6239}})
        return (
            f"VLLM_PLUGINS=ascend,afd vllm serve /m -ep --enforce-eager --max-num-seqs 8 {more} "
            f"--enable-dbo --dbo-decode-token-threshold 2 --additional-config '{afd}'"
        )

    status, spec, remarks = imported(script("attention", "-dp 2"), script("ffn", "--port 1"))
    assert status == 0, remarks
    assert spec["ffn"] == {"connector": "CAMP2P", "parallelism": {"expert": True}}
    assert spec["decode"]["dbo"] == {"enabled": True, "decodeTokenThreshold": 2}


def test_a_store_connector_becomes_a_kv_pool(imported):
    def script(config):
        command = f"vllm serve /m --kv-transfer-config '{json.dumps(config)}'"
        return f"export MOONCAKE_CONFIG_PATH=/p.json\n{command}"

    store = {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}
    status, spec, remarks = imported(script(store))
    assert (status, spec["kvPool"], spec["decode"]) == (0, {}, {}), remarks
    pull = {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}
    both = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {
            "connectors": [pull, store, {"kv_connector": "PreemptOffloadConnector"}]
        },
    }
    decode = f"vllm serve /m --kv-transfer-config '{json.dumps(pull | {'kv_role': 'kv_consumer'})}'"
    status, spec, remarks = imported(script(both), decode)
    assert (status, list(spec)[2:]) == (0, ["kvTransfer", "kvPool", "prefill", "decode"]), remarks


def launched(role, more=""):
    kv = json.dumps({"kv_connector": "MooncakeConnectorV2", "kv_role": role})
    return (
        'export DP="$3" PORT="$2"\n'
        f"vllm serve /m --port $PORT -ep -dp $DP -tp $7 --kv-transfer-config '{kv}' {more}"
    )


def test_each_script_can_be_given_its_own_sizes(imported):
    # Only decode's script uses the rank that both export.
    decode = launched("kv_consumer", "--reasoning-parser qwen3 --data-parallel-rank $RANK_OF_DP")
    scripts = [f"export RANK_OF_DP=0\n{each}" for each in (launched("kv_producer"), decode)]
    status, _, remarks = imported(*scripts)
    assert (status, "Give --set node1.sh:7=VALUE" in remarks) == (2, True)
    given = ["--set=node0.sh:3=2", "--set=3=8", "--set=7=1", "--set=node0.sh:7=4"]
    status, spec, remarks = imported(*scripts, options=given)
    assert status == 0, remarks
    parser = {"args": ["--reasoning-parser=qwen3"]}
    assert spec["prefill"] == {"parallelism": {"data": 2, "tensor": 4, "expert": True}, **parser}
    assert spec["decode"] == {"parallelism": {"data": 8, "expert": True}, **parser}
    assert "the scripts' own variables: DP, PORT, RANK_OF_DP" in remarks
    assert "not among the files" in imported(*scripts, options=["--set=node2.sh:3=2"])[2]


@pytest.mark.parametrize("start", ["M=/weights/m", "M=/weights/m/", "M=<MODEL>", ""])
def test_a_file_in_the_models_folder_gets_the_pods_path(imported, start):
    script = (
        f"{start}\nexport VOCABULARY=$M/tiktoken\nvllm serve $M --chat-template $M/tools.jinja "
        '--tokenizer "${M}" --hf-overrides.extra=$M/a --tool-parser-plugin /weights/m2/a.py'
    )
    status, spec, remarks = imported(script, options=["--model=hostpath:///srv/m"])
    assert status == 0, remarks
    assert spec["decode"] == {
        "args": [
            *("--chat-template=/models/main/tools.jinja", "--tokenizer=/models/main"),
            "--tool-parser-plugin=/weights/m2/a.py",
            '--hf-overrides={"extra": "/models/main/a"}',
        ],
        "env": [{"name": "VOCABULARY", "value": "/models/main/tiktoken"}],
    }
    assert remarks.count("Mount it") == 1


def test_what_differs_from_host_to_host_is_settled(imported):
    def script(node, share):
        return (
            f"export TRITON_CACHE_DIR=/tmp/{node} ASCEND_PROCESS_LOG_PATH=$PWD/logs\n"
            "export VLLM_ENGINE_READY_TIMEOUT_S=360000 HCCL_BUFFSIZE=${HCCL_BUFFSIZE:-300}\n"
            f"vllm serve /m --gpu-memory-utilization {share} --quantization None"
        )

    status, spec, remarks = imported(script(0, 0.92), script(1, 0.9))
    assert (status, spec["timeouts"]) == (0, {"startupSeconds": 86400}), remarks
    assert spec["decode"] == {
        "replicas": 2,
        "args": ["--gpu-memory-utilization=0.9"],
        "env": [{"name": "HCCL_BUFFSIZE", "value": "300"}],
    }


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
@pytest.mark.parametrize(
    "start",
    [
        {"command": ["vllm", "serve", "/m"], "args": ["-tp", "$(TP)", "--host=$(IP)"]},
        {"command": ["/bin/bash", "-lc"], "args": ["exec vllm serve /m \\\n -tp $TP --host $(IP)"]},
    ],
)
def test_a_kubernetes_manifest_gives_its_containers_commands(imported, dump, start):
    variables = [
        {"name": "TP", "value": "2"},
        {"name": "OMP_NUM_THREADS", "value": "$(TP)"},
        {"name": "HCCL_IF_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    ]
    variables += [variables[-1] | {"name": "IP"}]
    pod = {"containers": [{"name": "agent", "args": ["-v"]}, {**start, "env": variables}]}
    workload = {"apiVersion": "apps/v1", "spec": {"replicas": 3, "template": {"spec": pod}}}
    status, spec, remarks = imported(dump(workload))
    assert status == 0, remarks
    assert spec["decode"] == {
        "replicas": 3,
        "parallelism": {"tensor": 2},
        "env": [{"name": "OMP_NUM_THREADS", "value": "2"}],
    }


def test_a_script_for_an_earlier_release_names_it(imported):
    status, spec, _ = imported(
        "vllm serve /m --mamba-cache-mode none", options=["--release=0.30.0rc2"]
    )
    assert (status, spec["runtime"]) == (0, {"release": "0.30.0rc2"})


def test_no_secret_is_copied(imported):
    script = "export HF_TOKEN=hush1 S3_PASSWORD=hush2\nvllm serve a/b --api-key hush3"
    status, spec, remarks = imported(script, options=["--name=chat"])
    assert status == 0
    assert "hush" not in f"{spec}{remarks}"
    assert spec["router"] == {"apiKeySecret": {"name": "chat", "key": "api-key"}}
    assert spec["model"]["tokenSecret"] == {"name": "chat", "key": "hub-token"}
    assert spec["decode"]["env"][0]["valueFrom"]["secretKeyRef"]["key"] == "S3_PASSWORD"
    assert "Create a Secret named chat with the key api-key" in remarks


def test_a_manifest_that_admission_refuses_is_printed_with_the_reason(imported):
    status, spec, remarks = imported("vllm serve /m --max-num-sequences 4")
    assert (status, spec["decode"]["args"]) == (1, ["--max-num-sequences=4"])
    assert "error: spec.decode.args[0]" in remarks


@pytest.mark.parametrize(
    ("scripts", "said"),
    [
        (
            ["vllm serve /m \\\n -tp $TP \\\n --seed $(date)"],
            ["line 2: The script", "line 3: Only"],
        ),
        (["vllm serve /m --port 80 $MORE"], ["does not set $MORE"]),
        (["vllm serve /m --additional-config '{a: 1}'"], ["--additional-config is not JSON"]),
        (["echo vllm serve /m"], ["It runs no vllm serve command"]),
        (["apiVersion: v1\nkind: Service"], ["It is a Kubernetes manifest, and none of"]),
        (["vllm serve ./m"], ["Give --model"]),
        ([PREFILL], ["this prefill command needs a decode one"]),
        ([DECODE], ["this decode command needs a prefill one"]),
        (
            ["vllm serve /m --seed 1", "\nvllm serve /m --seed 2"],
            ["node1.sh, line 2: decode's --seed is 2, and 1 at node0.sh, line 1"],
        ),
    ],
)
def test_nothing_is_guessed(imported, scripts, said):
    status, output, remarks = imported(*scripts)
    assert (status, output) == (2, "")
    assert all(text in remarks for text in said), remarks


@pytest.mark.parametrize("release", profile.RELEASES)
def test_every_flag_is_written_so_that_it_reads_back(release):
    engine = profile.named(release)
    samples = {"json": ['={"a": [1, "é"]}', ".a.b=1"], "list": ["=-a", " a b"], "switch": [""]}
    for spelling, name in engine.spellings.items():
        for rest in samples.get(engine.flags[name]["kind"], ["=12", "=0.5", "=1k", "=a=b"]):
            words = (spelling + rest).split(" ") if rest.startswith(" ") else [spelling + rest]
            settings = args.settings(words, engine)
            assert args.settings(drafts.flag_words(settings, engine), engine) == settings
