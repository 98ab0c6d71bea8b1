"""validate, render and explain, as a user runs them."""

import io
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml

from ascend_operator.cli.main import main
from ascend_operator.cli.manifests import documents, reading
from ascend_runtime import pins
from tests.support import shapes

CLEAN = """\
apiVersion: ascend-inference.dev/v1alpha1
kind: AscendInferenceService
metadata:
  name: chat
spec:
  accelerator: A3
  model:
    uri: pvc://models/Qwen3-8B
    servedName: "通义 🙂"
  decode:
    replicas: 2
    parallelism: {tensor: 2}
"""
MANIFEST = yaml.safe_load(CLEAN)
FROM_CLUSTER = {
    **MANIFEST,
    "metadata": {
        "name": "chat",
        "creationTimestamp": "STAMP",
        "generation": 3,
        "resourceVersion": "812",
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}\n"},
        "managedFields": [{"fieldsV1": {"f:spec": {".": {}}}, "manager": "kubectl"}],
    },
    "status": {"conditions": []},
}
LISTED = yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [FROM_CLUSTER]})
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "tabs that YAML allows": CLEAN.replace(": A3", ":\tA3\t# chip\n\t").encode(),
    "joined files": b"kind: Secret\n---\n---\n" + CLEAN.encode("utf-8-sig"),
    "JSON with tabs": json.dumps(MANIFEST, indent="\t").encode(),
    "JSON after a tab": b"\t" + json.dumps(MANIFEST).encode() + b"\n\t\n",
    "JSON with a float": json.dumps(MANIFEST).replace("2}", "2.0}").encode(),
    "kubectl get": LISTED.replace("STAMP", "2026-01-01T00:00:00Z").encode(),
    "merge key": CLEAN.replace("{tensor: 2}", "{<<: {tensor: 4}, tensor: 2}").encode(),
}
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
UNREADABLE = {
    r"line 11: It is not YAML or JSON at '\treplicas: 2'": CLEAN.replace(
        "    replicas", "\treplicas"
    ),
    "line 12: The key 'replicas' is already on line 11": CLEAN.replace("parallelism", "replicas"),
    "line 9: Byte 0xd2 is not UTF-8": CLEAN.replace("🙂", "").encode("gbk"),
    "line 2: ascend-inference.dev has no kind": CLEAN.replace("InferenceS", "Inferences"),
    "line 4: A key is itself a mapping": CLEAN.replace("chat", "{{ .Release.Name }}"),
    "from line 12": CLEAN.replace("2}", "2"),
    "line 13: It is not YAML": CLEAN + "a: !!python/name:os.getcwd\n",
    "line 13: It holds the control character U+0001": CLEAN + "\x01",
    "Line 5 has a no-break space": CLEAN.replace("spec:", "spec:\xa0"),
    "line 1: It is not YAML or JSON at '```yaml'": f"```yaml\n{CLEAN}```",
    "holds no AscendInferenceService": "",
    "values, with aliases expanded": BOMB,
    "refers to itself": "a: &a [*a]",
    "more than 1000 aliases": f"[&a x, {'*a,' * 1001}]",
    "levels of nesting": "[" * 200,
    "exceeds 4 MiB": CLEAN + "#" * documents.LARGEST_FILE,
    "A number in this document": f"a: {'9' * 5000}",
}


@pytest.fixture
def aisctl(tmp_path, capsys):
    def run(command, content, *more):
        path = tmp_path / "service.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main([command, str(path), *map(str, more)]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_renders_like_the_clean_one(aisctl, form):
    clean = aisctl("render", CLEAN)
    assert clean[0] == 0
    assert aisctl("render", SAVED[form]) == clean


@pytest.mark.parametrize("command", ["render", "explain"])
def test_a_gateway_is_checked_and_said_to_be_left_out(aisctl, command):
    gateway = MANIFEST | {"kind": "AscendInferenceGateway", "metadata": {"name": "llm"}, "spec": {}}
    status, output, remarks = aisctl(command, f"{CLEAN}---\n{json.dumps(gateway)}")
    assert (status, output) == aisctl(command, CLEAN)[:2]
    assert "gateway llm is checked and not" in remarks
    gateway["spec"] = {"service": {"type": "NodePort"}}
    status, _, remarks = aisctl(command, json.dumps(gateway))
    assert (status, "[gateway-open]" in remarks) == (1, True)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    assert reading.load("-") == [MANIFEST]


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_exits_2_with_the_cause(aisctl, cause):
    status, output, errors = aisctl("validate", UNREADABLE[cause])
    assert (status, output) == (2, "")
    assert cause in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize(
    ("old", "new", "field", "line", "fix"),
    [
        ("A3", "a3", "spec.accelerator", 6, "Write A3."),
        ('"通义 🙂"', "3.10", "spec.model.servedName", 9, "Put the value in quotes."),
        ('"通义 🙂"', "y", "spec.model.servedName", 9, "Put the value in quotes."),
        ("replicas: 2", "args:\n    - --seed\n    - 7", "spec.decode.args[1]", 13, "Put the"),
        ("replicas: 2", "tensor: 2", "spec.decode.tensor", 11, "Move it under spec.prefill.par"),
        ("v1alpha1", "v1", "apiVersion", 1, "Write ascend-inference.dev/v1alpha1."),
        ("name: chat", "name: chat\n  labels: {a: 1}", "metadata.labels.a", 5, "Give text"),
        ("spec:", "suspend: true\nspec:", "suspend", 5, "Indent it under spec"),
    ],
)
def test_a_finding_names_its_field_line_and_fix(aisctl, old, new, field, line, fix):
    status, output, _ = aisctl("validate", CLEAN.replace(old, new), "-o", "json")
    (finding,) = (f for f in json.loads(output)["findings"] if f["severity"] == "error")
    assert (status, finding["field"], finding["line"]) == (1, field, line)
    assert finding["fix"].startswith(fix)
    assert finding["rule"]
    assert finding["message"]


def test_json_output_stays_json_for_an_unreadable_file(aisctl, tmp_path):
    status, output, _ = aisctl("validate", CLEAN, tmp_path / "absent", "-o", "json")
    assert status == 2
    assert [finding["rule"] for finding in json.loads(output)["findings"]] == ["unreadable"]


def test_the_model_is_a_config_file_or_a_folder(aisctl, tmp_path):
    folder, three = shapes.write("Qwen3-8B", tmp_path), CLEAN.replace("tensor: 2", "tensor: 3")
    status, output, _ = aisctl("validate", three)
    assert status == 0
    assert "--model-config" in output
    for given in (folder, folder / "config.json"):
        assert aisctl("validate", three, "--model-config", given)[0] == 1
    assert aisctl("validate", three, "--model-config", tmp_path)[0] == 2


def test_values_give_pools_and_images(aisctl, tmp_path):
    values, pooled = tmp_path / "values.yaml", CLEAN + "  pool: cce\n"
    pools = "pools:\n  cce: {accelerator: A3, resourceName: huawei.com/ascend-1980}\n"
    values.write_text(f"replicas: 2\nimageRegistry: r.example/\n{pools}")
    assert aisctl("render", pooled)[:2] == (1, "")
    made = yaml.safe_load_all(aisctl("render", pooled, "--values", values)[1])
    (container,) = next(item for item in made if item["kind"] == "Pod")["spec"]["containers"]
    assert container["resources"]["limits"] == {"huawei.com/ascend-1980": "2"}
    assert container["image"].startswith("r.example/ascend-runtime:")
    values.write_text(pools.replace("resourceName", "resource"))
    status, _, errors = aisctl("render", pooled, "--values", values)
    assert status == 2
    assert "line 2: pools.cce.resource" in errors


def test_render_prints_nothing_if_one_of_the_services_is_refused(aisctl):
    assert aisctl("render", f"{CLEAN}---\n{CLEAN.replace('A3', 'A4')}")[:2] == (1, "")


def test_render_quotes_text_that_kubectl_would_read_as_something_else(aisctl):
    variables = "    env: [{name: A, value: 'y'}, {name: B, value: '1e3'}]\n"
    output = aisctl("render", CLEAN + variables)[1]
    assert "value: 'y'" in output
    assert "value: '1e3'" in output


def test_explain_shows_pods_ranks_ports_and_memory(aisctl, tmp_path):
    wide = CLEAN.replace("tensor: 2", "tensor: 32")
    status, output, _ = aisctl(
        "explain", wide, "--model-config", shapes.write("Qwen3-8B", tmp_path)
    )
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert status == 0
    assert "decode 2 2 32 64 FullDecodeOnly data 1, tensor 32" in rows
    assert "decode 0 16 272Gi 0 (part 1 of 2) http 8200, health 8299, master 7250" in rows
    assert "decode 1 16 272Gi 0 (part 2 of 2) health 8299" in rows
    # 36 layers of one KV head of 128 values, keys and values, at 2 bytes.
    assert f"{36 * 128 * 4 * 40960 / 2**30:.1f} (40960 tokens) 58.9" in rows[-2]


def test_explain_counts_nodes_and_the_tokens_of_the_kv_cache(aisctl, tmp_path):
    manifest = CLEAN.replace("replicas: 2", "replicas: 9")
    manifest += "    args: [--kv-cache-memory-bytes=9G]\n"
    model = ("--model-config", shapes.write("Qwen3-8B", tmp_path))
    (service,) = json.loads(aisctl("explain", manifest, *model, "-o", "json")[1])["services"]
    assert (service["devices"], service["nodes"]) == (18, 2)
    # Each device has 4 of the 8 KV heads.
    tokens = 9 * 2**30 // (36 * 4 * 128 * 4)
    assert service["roles"]["decode"]["memoryPerDevice"]["kvCacheTokens"] == tokens
    output = aisctl("explain", manifest, *model)[1]
    assert "on 18 x A3, in 2 nodes" in output
    assert f"at most {tokens:,}" in output


def test_on_the_hosts_network_pods_of_one_role_need_a_node_each(aisctl, tmp_path):
    (tmp_path / "values.yaml").write_text("pools: {a3: {accelerator: A3, hostNetwork: true}}")
    paired = CLEAN + "  prefill: {parallelism: {tensor: 2}}\n"
    assert "in 1 node of" in aisctl("explain", paired)[1]
    assert "in 2 nodes" in aisctl("explain", paired, "--values", tmp_path / "values.yaml")[1]


def test_render_and_explain_start_the_instances_that_scaling_asks_for(aisctl):
    manifest = CLEAN.replace("replicas: 2", "replicas: 4")
    manifest += "  prefill: {parallelism: {tensor: 2}}\n  scaling: {minPrefillPerDecode: 1}\n"
    made = yaml.safe_load_all(aisctl("render", manifest)[1])
    pods = [item["metadata"]["name"] for item in made if item["kind"] == "Pod"]
    assert sum("-prefill-" in name for name in pods) == 4
    (service,) = json.loads(aisctl("explain", manifest, "-o", "json")[1])["services"]
    assert service["roles"]["prefill"]["instances"] == 4


def test_tabs_in_a_block_scalar_are_kept(aisctl):
    block = "    env:\n\t# a comment\n    - name: A\n      value: |\n"
    block += "        a\n        \t# b\n        \t\n        c\n"
    made = yaml.safe_load_all(aisctl("render", CLEAN + block)[1])
    (container,) = next(item for item in made if item["kind"] == "Pod")["spec"]["containers"]
    assert {"name": "A", "value": "a\n\t# b\n\t\nc\n"} in container["env"]


def test_a_no_break_space_in_the_indentation_is_shown(aisctl):
    status, output, _ = aisctl("validate", CLEAN.replace("  decode", "\xa0\xa0decode"))
    assert status == 1
    assert "line 10" in output
    assert r"'\xa0\xa0decode'" in output


def test_no_escape_code_reaches_the_terminal(aisctl):
    named = CLEAN.replace("chat", r'"a\e[2J\x9bb\nc: accepted"')
    _, output, errors = aisctl("validate", named, "absent\x1b[2J")
    assert r"a\x1b[2J\x9bb c: accepted: refused" in output
    assert r"absent\x1b[2J: No such file" in errors
    assert (output + errors).replace("\n", "").isprintable()


def test_the_version_names_the_engine_releases(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    output = capsys.readouterr().out
    assert output.startswith(f"aisctl {version('ascend-inference-operator')}")
    assert pins.VLLM_ASCEND in output


def test_bash_completes_commands_and_options(capsys):
    main(["completion", "bash"])
    script = capsys.readouterr().out

    def completed(*words):
        ask = f"COMP_WORDS=(aisctl {' '.join(words)}); COMP_CWORD={len(words)}; _shtab_aisctl"
        shell = f'{script}\n{ask}; echo "${{COMPREPLY[@]}}"'
        return subprocess.check_output(["bash"], input=shell, text=True).split()

    assert completed("vali") == ["validate"]
    assert completed("explain", "--mod") == ["--model-config"]


def test_validate_imports_nothing_heavy(tmp_path):
    (tmp_path / "service.yaml").write_bytes(CLEAN.encode())
    words = ["validate", str(tmp_path / "service.yaml")]
    words += ["--model-config", str(shapes.write("Qwen3-8B", tmp_path))]
    script = f"import sys, ascend_operator.cli.main as m; m.main({words}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ascend_operator.admission.review" in loaded
    assert not {"kopf", "kubernetes", "torch", "aiohttp", "huggingface_hub", "rich"} & set(loaded)
