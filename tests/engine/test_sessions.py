"""The FFN follows its peers' announcements and checks them, with no model on either side."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from vllm.config import CUDAGraphMode

from ascend_runtime.afd import connector, engine_config
from ascend_runtime.afd.attention_session import _connect
from ascend_runtime.afd.ffn_session import FfnSession
from ascend_runtime.afd.messages import Stage, Step
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.compat import process_group
from ascend_sandbox.npu.settings import CHIP_VARIABLE
from tests.engine.instance import Processes, assert_ends
from tests.engine.sessions import HELLO, ROWS, STAGE, Attention, Doubling, serve_ffn, settings_for
from tests.engine.stars import LINKS, run_members


def outcomes(act, hello=HELLO, link="P2P", ffn=serve_ffn, fabric="HCCS"):
    settings = settings_for(link)

    def attention():
        # A stranger calls first, which must do no harm.
        stranger = _connect(*settings.control_address(0))
        stranger.sendall(b"GET / HTTP/1.1\r\n")
        side = Attention(settings, hello, print)
        with side.session.control.reporting():
            result = act(side)
        side.close()
        return result

    return run_members(
        lambda: ffn(settings, on_failure=print),
        attention,
        variables={CHIP_VARIABLE: "A3"},
        fabric=fabric,
    )


def replays_among_eager_steps(side):
    side.capture(2)
    side.capture(1)
    answers = []
    for value, step in enumerate([("replay", 2), ("eager", 2), ("replay", 1), ("replay", 2)], 1):
        side.rows.fill_(value)
        answers += side.step(*step)
    return answers


@pytest.mark.parametrize(("link", "fabric"), LINKS)
def test_the_ffn_follows_each_steps_mode(link, fabric):
    ffn, answers = outcomes(replays_among_eager_steps, link=link, fabric=fabric)
    assert answers == [4, 8, 12, 16]
    assert (ffn.split_steps, ffn.split_replays, ffn.unsplit_replays) == (3, 2, 1)
    assert ffn.layer_calls == 14


def test_attention_learns_which_steps_the_ffn_can_capture():
    def act(side):
        sizes = [(3,), (4,), (3, 3), (3, 4)]
        return [side.session.can_capture([Stage(n, n, (n,)) for n in size]) for size in sizes]

    assert outcomes(act, ffn=partial(serve_ffn, graph_rows=3))[1] == [True, False, True, False]


def test_two_sizes_with_equal_rows_each_get_a_graph_on_the_ffn():
    """Each of two tensor ranks sends three rows for five tokens, and for six."""
    settings = replace(settings_for(), attention_ranks=2)

    def ffn():
        session = FfnSession(settings, replace(HELLO, row_limit=16), print)
        session.handshake()
        session.open(ROWS)
        session.serve(Doubling())
        return session.metrics.unsplit_replays

    def attention(rank):
        side = Attention(settings, replace(HELLO, rank=rank, tensor_ranks=2), print)
        session, graphs, answers = side.session, {}, []
        hidden = torch.ones(6, ROWS.width, device=ROWS.device)
        for mode, tokens in [("capture", 6), ("capture", 5), ("replay", 6), ("replay", 5)]:
            session.begin((Stage(tokens, tokens, (tokens,)),), mode)
            if mode == "capture":
                graphs[tokens] = torch.npu.NPUGraph()
                with torch.npu.graph(graphs[tokens]):
                    for _ in range(ROWS.layers):
                        answer = session.exchange(0, hidden[:tokens], lambda: None)
            else:
                graphs[tokens].replay()
                answers.append(answer[:, 0].tolist())
            session.finish()
        side.close()
        return answers

    assert run_members(ffn, partial(attention, 0), partial(attention, 1), fabric="RoCE") == [
        2,
        [[2, 2, 2], [2, 2, 2]],
        [[2, 2, 2], [2, 2, 0]],
    ]


def test_the_ffn_resets_its_graphs_before_it_leaves_their_groups():
    def ffn(settings, on_failure):
        calls = []
        with (
            patch.object(torch.npu.NPUGraph, "reset", lambda _graph: calls.append("reset")),
            patch.object(process_group, "leave", lambda _group: calls.append("leave")),
        ):
            serve_ffn(settings, on_failure=on_failure)
        return calls

    assert outcomes(replays_among_eager_steps, ffn=ffn)[0] == ["reset"] * 4 + ["leave"] * 2


@pytest.mark.parametrize("link", connector.CLASSES)
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_no_answer_leaves_a_step_with_a_stale_stamp(link, mode):
    def act(side):
        side.capture()
        side.step(mode)
        side.session._connector.begin = lambda _transaction, _counts: None
        return side.step(mode)

    settings = settings_for(link)
    with Processes() as processes:
        on_a3 = {CHIP_VARIABLE: "A3"}
        ffn = processes.fork("ffn", on_a3, serve_ffn, settings)
        attention = processes.fork("attention", on_a3, lambda: print(act(Attention(settings))))
        assert_ends(ffn.pid, attention.pid)
        assert "[4.0]" not in processes.log("attention")
        assert processes.cause("ffn") == processes.cause("attention")
        stamped, announced = processes.cause("ffn").split("control announced")
        assert "'transaction': 2" in stamped and "'transaction': 3" in announced


def announcing(*stages, transaction=1, mode="eager"):
    def act(side):
        side.session._ffn.send(Step(transaction, stages, mode))
        side.session.control.receive(side.session._ffn)

    return act


def with_rows(count):
    def act(side):
        side.rows = side.rows[:count]
        side.step()

    return act


def with_one_layer(side):
    with side.transaction():
        side.forward(layers=1)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (announcing(Stage(3, 3, (3,)), transaction=2), "transaction 1 is due"),
        (announcing(*[Stage(1, 1, (1,))] * 3), "1 to 2 stages"),
        (announcing(Stage(4, 3, (3,))), "counts contradict"),
        (announcing(Stage(3, 3, (4,))), "counts contradict"),
        (announcing(Stage(9, 9, (9,))), "the batch limit"),
        (announcing(STAGE, mode="replay"), "which it never captured"),
        (with_rows(2), "has 2 rows, but control announced"),
        (with_one_layer, "sent [1] layers, and the FFN has 2"),
    ],
)
def test_mismatch_is_an_error_on_both_sides(act, cause):
    for outcome in outcomes(act):
        assert isinstance(outcome, AfdError)
        assert cause in str(outcome)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"shared": {**HELLO.shared, "model": "n", "vLLM": "2"}},
            "model is 'n' on attention and 'm' on FFN; vLLM is",
        ),
        ({"shared": {**HELLO.shared, "FFN ranks": 2}}, "FFN ranks is 2 on attention"),
        ({"row_limit": 9}, "Raise it to 9"),
        ({"rank": 3}, "which awaits {0}"),
    ],
)
def test_difference_in_the_handshake_is_named(change, cause):
    assert cause in str(outcomes(Attention.step, replace(HELLO, **change))[0])


def graphs(captured=CUDAGraphMode.FULL_DECODE_ONLY, mode=0):
    return SimpleNamespace(cudagraph_mode=captured, mode=mode)


def config(**changes):
    model = {"runner_type": "generate", "architecture": "LlamaForCausalLM"}
    parallel = dict.fromkeys(
        ("pipeline_parallel_size", "prefill_context_parallel_size", "decode_context_parallel_size"),
        1,
    )
    parallel |= {"use_sequence_parallel_moe": False, "enable_eplb": False}
    top = {
        "compilation_config": graphs(),
        "cache_config": SimpleNamespace(use_replayssm=False),
        "lora_config": None,
        "attention_config": SimpleNamespace(hisparse_config=None),
        "speculative_config": None,
        "additional_config": {},
    }
    model, parallel, top = (
        {key: changes.get(key, value) for key, value in part.items()}
        for part in (model, parallel, top)
    )
    return SimpleNamespace(
        model_config=SimpleNamespace(**model), parallel_config=SimpleNamespace(**parallel), **top
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (
            {"compilation_config": graphs(CUDAGraphMode.PIECEWISE)},
            "graph mode PIECEWISE",
        ),
        ({"compilation_config": graphs(mode=3)}, "torch.compile"),
        (
            {"additional_config": {"ascend_compilation_config": {"enable_static_kernel": True}}},
            "static kernels",
        ),
        ({"speculative_config": SimpleNamespace(method="eagle")}, "speculative decoding"),
        ({"additional_config": {"sparse_kv_offload_config": {"enabled": True}}}, "KV offload"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"cache_config": SimpleNamespace(use_replayssm=True)}, "ReplaySSM"),
        ({"decode_context_parallel_size": 2}, "context parallelism"),
        (
            {"architecture": "MixtralForCausalLM"},
            "MixtralForCausalLM, whose layers it cannot split",
        ),
    ],
)
def test_pod_refuses_what_admission_would(changes, named):
    engine_config.check_supported(config())
    with pytest.raises(AfdError, match=named):
        engine_config.check_supported(config(**changes))


@pytest.mark.parametrize(("name", "value"), [("TASK_QUEUE_ENABLE", "2"), ("RANK_TABLE_FILE", "t")])
def test_pod_refuses_a_variable(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(AfdError, match=name):
        engine_config.check_supported(config())
