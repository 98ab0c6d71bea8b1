"""Writes a chat model with two LoRA adapters, and what transformers and PEFT make of it.

Runs in the engine's environment: python router_models.py LLAMA EMBEDDER TARGET
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer

TEMPLATE = "{% if tools %}w8 {% endif %}{% for m in messages %}{{ m.content }} {% endfor %}w9"
# A random model cannot write JSON, so one of its tokens is a whole call.
TOOL_TOKEN = 511
TOOL_CALL = '<tool_call>{"name":"weather","arguments":{"city":"Oslo"}}</tool_call>'
NEW_TOKENS = 8
LEAST_LEAD = 1e-3
PASSAGES = [
    "Where do bees live?",
    "The train leaves the station at noon.",
    "A colony builds its hive in a hollow tree, and fills the combs with honey.",
]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_chat_model(llama, folder):
    load(llama).save_pretrained(folder)
    words = json.loads((llama / "tokenizer.json").read_text())
    words["model"]["vocab"][TOOL_CALL] = words["model"]["vocab"].pop(f"w{TOOL_TOKEN}")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(words)),
        eos_token="w2",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)


def with_adapter(base, folder, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load(base), config).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(load(base), folder)


def greedy(model, prompt):
    """The answer, or None if rounding could change it or it holds a token that is no word."""
    ids = list(prompt)
    for _ in range(NEW_TOKENS):
        best = model(torch.tensor([ids])).logits[0, -1].topk(2)
        ids.append(int(best.indices[0]))
        if best.values[0] - best.values[1] < LEAST_LEAD or ids[-1] in (2, TOOL_TOKEN):
            return None
    return [f"w{token}" for token in ids[len(prompt) :]]


def clear_answers(models):
    """The first question that each of the models answers without a near tie."""
    for first in range(300, 500):
        question = [first, 340, 350, 360]
        answers = {name: greedy(model, [*question, 9]) for name, model in models.items()}
        if all(answers.values()):
            return {"question": " ".join(f"w{token}" for token in question), "answers": answers}


def embeddings(folder):
    """As the model's card says: the mean over a text's tokens, at unit length."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    means = (model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in PASSAGES)
    vectors = (torch.nn.functional.normalize(mean, dim=0).tolist() for mean in means)
    return dict(zip(PASSAGES, vectors, strict=True))


if __name__ == "__main__":
    llama, embedder, target = map(Path, sys.argv[1:])
    base = target / "chat"
    with torch.no_grad():
        save_chat_model(llama, base)
        models = {"chat": load(base)}
        for seed, name in enumerate(("sql", "poems")):
            models[name] = with_adapter(base, target / name, seed)
        expected = clear_answers(models) | {"toolToken": TOOL_TOKEN}
        expected["embeddings"] = embeddings(embedder)
    (target / "expected.json").write_text(json.dumps(expected))
