"""transformers' greedy answers, from a process that has neither vLLM nor the emulator."""

import functools
import importlib
import itertools
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The module that loads the judge of a model type, if it is not `quantised`.
_NETWORKS = {
    "deepseek_v4": "families.deepseek_v4",
    "minimax_m3_vl": "families.minimax_m3",
    "qwen3_5": "families.qwen3_5",
    "qwen3_5_moe": "families.qwen3_5",
}


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    # How far the best token led the second at each position.
    leads: list[float]

    def decided(self, tolerance):
        """The part before the first near tie, where rounding alone may change the token."""
        count = next((i for i, lead in enumerate(self.leads) if lead < 2 * tolerance), None)
        return Answer(self.prompt, self.tokens[:count], self.logprobs[:count], self.leads[:count])


@dataclass(frozen=True)
class Verdict:
    """How an engine's greedy tokens look to the oracle, which is fed those same tokens."""

    # For each token: how far the engine's log-probability is off, and how far the oracle's best
    # token leads it.
    errors: list[float]
    shortfalls: list[float]

    @property
    def agrees_within_w8a8_rounding(self):
        """One flipped rounding can move a single token far, so errors go by their median."""
        return statistics.median(self.errors) < 0.02 and max(self.shortfalls) < 0.15

    @property
    def agrees_beside_an_int8_indexer(self):
        """At a near tie it also attends to another entry, which moves that token further still."""
        return statistics.median(self.errors) < 0.03 and max(self.shortfalls) < 0.3

    def __repr__(self):
        return (
            f"Verdict(best token {self.shortfalls.count(0)}/{len(self.shortfalls)}, "
            f"worst shortfall {max(self.shortfalls):.3f}, "
            f"median error {statistics.median(self.errors):.4f})"
        )


class Oracle:
    def __init__(self, python):
        self._process = subprocess.Popen(
            [python, "-I", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def _ask(self, question, model, *arguments):
        print(json.dumps([question, str(model), *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def answer(self, model, prompt, count):
        """`prompt` is token ids, or chat messages in transformers' form."""
        return Answer(**self._ask("answer", model, prompt, count))

    def bfloat16_error(self, model, answer):
        """How far attention in bfloat16 moves the answer's log-probabilities, in a few trials.

        It is large if that rounding can change a token's experts.
        """
        return self._ask("bfloat16_error", model, answer.prompt, answer.tokens, answer.logprobs)

    def judge(self, model, completions):
        """Judge a W8A8 model's (prompt, tokens, logprobs). A near tie spoils nothing after it."""
        errors, shortfalls = [], []
        for prompt, tokens, logprobs in completions:
            own, behind = self._ask("score", model, prompt, tokens)
            errors += [abs(a - b) for a, b in zip(own, logprobs, strict=True)]
            shortfalls += behind
        return Verdict(errors, shortfalls)

    def accepted_drafts(self, model, prompt, tokens, speculative_tokens):
        """For each step that gives these tokens, how many of the MTP layer's drafts are right."""
        return self._ask("accepted_drafts", model, prompt, tokens, speculative_tokens)

    def relevance(self, model, query, documents):
        """A cross-encoder's logit for each document."""
        return self._ask("relevance", model, query, documents)

    def transcript(self, model, recording):
        """Whisper's greedy text for a 16 kHz WAV file of English speech."""
        return self._ask("transcript", model, str(recording))

    def close(self):
        self._process.kill()
        self._process.communicate()


@functools.cache
def _load(folder):
    has_images = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model, transformers.AutoProcessor.from_pretrained(folder)


@functools.cache
def _load_network(folder):
    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    return importlib.import_module(_NETWORKS.get(model_type, "quantised")).load(Path(folder))


def _answer(folder, prompt, count):
    model, processor = _load(folder)
    if isinstance(prompt[0], int):
        ids = torch.tensor([prompt])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    else:
        inputs = processor.apply_chat_template(
            prompt, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    result = model.generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(result.logits).log_softmax(-1).topk(2).values
    return {
        "prompt": inputs["input_ids"][0].tolist(),
        "tokens": result.sequences[0, -count:].tolist(),
        "logprobs": best[:, 0].tolist(),
        "leads": (best[:, 0] - best[:, 1]).tolist(),
    }


def _attend_in_bfloat16(module, query, key, value, _mask, scaling, **_options):
    # The first trial rounds to nearest. The others stand for other orders of computing.
    generator = torch.Generator().manual_seed(module.layer_idx)

    def rounded(tensor):
        noise = (torch.rand(tensor.shape, generator=generator) - 0.5) / 2**9
        noise[0] = 0
        return (tensor * (1 + noise)).bfloat16().float()

    output = torch.nn.functional.scaled_dot_product_attention(
        *map(rounded, (query, key, value)), is_causal=True, scale=scaling
    )
    return rounded(output).transpose(1, 2), None


@functools.cache
def _load_rounding(folder):
    transformers.AttentionInterface.register("rounding", _attend_in_bfloat16)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="rounding"
    )


def _bfloat16_error(folder, prompt, tokens, logprobs):
    trials = torch.tensor([prompt + tokens[:-1]] * 4)
    logits = _load_rounding(folder)(trials, use_cache=False, logits_to_keep=len(tokens)).logits
    found = logits.log_softmax(-1)[:, range(len(tokens)), tokens]
    return (found - torch.tensor(logprobs)).abs().max().item()


def _with_other_experts(network, ids, position):
    """The log-probabilities at a position, if rounding tips one layer's choice of expert group.

    A group's score is the sum of two experts', so this turns only a lead below 0.02.
    """
    groups = getattr(network.model.config, "n_group", 0)
    gates = [m for m in network.model.modules() if hasattr(m, "e_score_correction_bias")]
    for gate, group in itertools.product(gates, range(groups)):
        bias = gate.e_score_correction_bias
        gate.e_score_correction_bias = bias.repeat(len(ids), 1)
        gate.e_score_correction_bias[position].view(groups, -1)[group] += 0.01
        logits = network.logits(ids)[position]
        gate.e_score_correction_bias = bias
        yield logits.log_softmax(-1)


def _score(folder, prompt, tokens):
    """Each token's log-probability, and how far the best token leads it."""
    network, ids = _load_network(folder), prompt + tokens
    logprobs = network.logits(ids)[len(prompt) - 1 : -1].log_softmax(-1)
    own = logprobs[range(len(tokens)), tokens]
    shortfalls = (logprobs.amax(-1) - own).tolist()
    worst = shortfalls.index(max(shortfalls))
    for other in _with_other_experts(network, ids, len(prompt) - 1 + worst):
        shortfalls[worst] = min(shortfalls[worst], (other.max() - other[tokens[worst]]).item())
    return own.tolist(), shortfalls


def _accepted_drafts(folder, prompt, tokens, speculative_tokens):
    network, ids = _load_network(folder), prompt + tokens
    hidden, known, steps = network.hidden(ids), len(prompt) + 1, []
    while known < len(ids):
        drafts = network.drafts(hidden[: known - 1], ids[1:known], speculative_tokens)
        hits = [draft == token for draft, token in zip(drafts, ids[known:], strict=False)]
        steps.append([*hits, False].index(False))
        known += steps[-1] + 1
    return steps


def _relevance(folder, query, documents):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = (tokenizer(query, document, return_tensors="pt") for document in documents)
    return [model(**pair).logits.item() for pair in pairs]


def _transcript(folder, recording):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    samples, rate = importlib.import_module("soundfile").read(recording)
    features = processor(samples, sampling_rate=rate, return_tensors="pt")
    (tokens,) = model.generate(**features, language="en", task="transcribe")
    return processor.decode(tokens, skip_special_tokens=True)


if __name__ == "__main__":
    import torch
    import transformers

    sys.path.append(str(Path(__file__).parent))  # Isolated mode leaves it out.
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    QUESTIONS = {
        "answer": _answer,
        "bfloat16_error": _bfloat16_error,
        "score": _score,
        "accepted_drafts": _accepted_drafts,
        "relevance": _relevance,
        "transcript": _transcript,
    }
    for line in sys.stdin:
        question, *arguments = json.loads(line)
        print(json.dumps(QUESTIONS[question](*arguments)), flush=True)
