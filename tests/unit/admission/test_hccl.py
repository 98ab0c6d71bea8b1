"""What HCCL and MC2 ask of a service: each chip's rows and buffer, and graphs' links over RoCE."""

import json

import pytest

from ascend_operator.api.site import Site
from ascend_operator.plan import batches, captured_links, command, layout
from tests.unit.admission.builders import judge, rules, spec
from tests.unit.plan import services

R1, QWEN, LITE = "DeepSeek-R1-W8A8", "Qwen3-235B-A22B", "DeepSeek-V2-Lite"
SIZES = f"-cc.{batches.DECODE_SIZES}"


def role(ranks, *words, more=""):
    return f"{{parallelism: {{data: {ranks}, expert: true}}, args: {json.dumps(words)}, {more}}}"


def pod_of(service, name):
    """The flags and the variables of a role's first pod."""
    member = layout.members(service.spec, name, service.pool)[0]
    words = command.engine_command(service, member)
    return dict(word.partition("=")[::2] for word in words), command.variables(service, member)


@pytest.mark.parametrize(
    ("chip", "model", "decode", "mebibytes"),
    [
        ("A3", R1, role(2, "--max-num-seqs=512"), "3824"),
        ("A3", R1, role(2, "--max-num-seqs=2048", more="graphMode: Eager"), "3824"),
        ("A3", R1, role(2, "--max-num-seqs=26"), None),
        ("A3", R1, role(2, "--max-num-seqs=27"), "202"),
        ("A3", QWEN, role(2, "--max-num-seqs=512"), "1152"),
        ("A5", QWEN, role(2, "--max-num-seqs=512"), "1152"),
        # Each of these makes the engine give MC2 512 rows.
        ("A3", QWEN, role(2, "--additional-config.enable_prefill_mc2=true"), "1152"),
        ("A3", QWEN, role(2, f"{SIZES}=[8]"), "1152"),
        ("A3", QWEN, role(2, f"{SIZES}=[128]", f"-cc.{batches.PREFILL_SIZES}=[]"), "288"),
        ("A3", QWEN, role(2, "--eplb-config.num_redundant_experts=128"), "1120"),
        ("A3", QWEN, role(2, "--additional-config.mc2_comm_alg=fullmesh_v2"), "608"),
        # ops-transformer's formula gives 900 MiB for this. With 8 ranks an A2 gathers instead.
        ("A2", R1, role(16), "900"),
        ("A2", R1, role(64), "1796"),
        ("A2", R1, role(8), None),
        ("A2", R1, role(16, "--additional-config.mc2_comm_alg=hierarchy"), None),
    ],
)
def test_a_role_gets_the_buffer_that_its_chips_kernel_asks_for(chip, model, decode, mebibytes):
    service = judge(f"accelerator: {chip}, decode: {decode}", model).service
    assert pod_of(service, "decode")[1].get("HCCL_BUFFSIZE") == mebibytes


@pytest.mark.parametrize(("experts", "is_refused"), [(384, True), (400, False)])
def test_an_a2_uses_mc2_with_at_most_24_experts_on_a_rank(experts, is_refused):
    found = judge(f"decode: {role(16, '--max-num-seqs=257')}", R1, {"experts": experts}).findings
    assert ("mc2-rows" in rules(found)) == is_refused


def test_an_ffn_on_a2_gives_mc2_no_more_rows_than_it_takes():
    verdict = judge(f"decode: {role(32)}, ffn: {role(16)}", R1)
    flags, variables = pod_of(verdict.service, "ffn")
    assert (flags["--max-num-seqs"], variables["HCCL_BUFFSIZE"]) == ("256", "900")
    assert rules(verdict.findings) & {"mc2-rows", "ffn-mc2-rows"} == {"ffn-mc2-rows"}


def with_graphs(*words, more="", ranks=1):
    decode = role(ranks, *words, more="graphMode: FullDecodeOnly, dbo: {enabled: true}")
    return f"ffn: {{}}, decode: {decode}, {more}"


def test_links_are_counted_for_each_layer_direction_stage_and_peer():
    service = judge(with_graphs(f"{SIZES}=[1,31,32,33]", ranks=2), LITE).service
    graphs = batches.decode_graphs(service.roles["decode"])
    # Of these, only 32 is both even and large enough to be split.
    assert captured_links.count(service, graphs) == 27 * 2 * (4 + 2) * 2


@pytest.mark.parametrize(
    ("ranks", "words", "sizes"),
    [
        (1, [], [1, 2, 4, 8, 16, 32, 64, 128, 256]),
        (2, [], [1, 4, 16, 64, 256]),
        (1, ["--max-num-seqs=48"], None),
    ],
)
def test_the_operator_thins_vllms_sizes_until_their_links_fit(ranks, words, sizes):
    verdict = judge(with_graphs(*words, ranks=ranks), LITE)
    graphs = json.loads(pod_of(verdict.service, "decode")[0]["--compilation-config"])
    assert graphs.get(batches.DECODE_SIZES) == sizes
    assert "ffn-captured-links" not in rules(verdict.findings)
    assert ("ffn-fewer-graphs" in rules(verdict.findings)) == bool(sizes)


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        (with_graphs(f"{SIZES}={list(range(1, 22))}"), "Capture only 1, 2, 5, 10 or 21 requests"),
        (with_graphs(ranks=8), "Set it to Eager, or give"),
        (with_graphs(more="runtime: {release: 0.30.0rc2}"), "use a newer image"),
    ],
)
def test_graphs_that_roce_is_not_known_to_hold_are_refused(changes, fix):
    (found,) = (f for f in judge(changes, LITE).findings if f.rule == "ffn-captured-links")
    assert found.severity == "error" and fix in found.fix


@pytest.mark.parametrize(
    ("chip", "pool", "over_roce"),
    [
        ("A2", {"hostNetwork": True}, True),
        ("A2", {"topologyKey": "kubernetes.io/hostname"}, True),
        ("A2", {"hostNetwork": True, "topologyKey": "kubernetes.io/hostname"}, False),
        ("A3", {}, False),
    ],
)
def test_links_count_only_where_pods_may_be_different_servers(chip, pool, over_roce):
    site = Site.model_validate({"pools": {"own": {"accelerator": chip, **pool}}})
    raw = spec(with_graphs(ranks=8, more=f"accelerator: {chip}, pool: own"), LITE)
    found = services.review("test", raw, site, services.facts_for(raw)).findings
    assert ("ffn-captured-links" in rules(found)) == over_roce
