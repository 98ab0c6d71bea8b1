"""transformers' greedy answers, from a process that has neither vLLM nor the emulator."""

import json
import subprocess
import sys
from dataclasses import dataclass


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


class Oracle:
    def __init__(self, python):
        self._process = subprocess.Popen(
            [python, "-I", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def answer(self, model, prompt, count):
        """`prompt` is token ids, or chat messages in transformers' form."""
        print(json.dumps([str(model), prompt, count]), file=self._process.stdin, flush=True)
        return Answer(**json.loads(self._process.stdout.readline()))

    def close(self):
        self._process.kill()
        self._process.communicate()


def _serve():
    import functools

    import torch
    import transformers

    transformers.logging.disable_progress_bar()

    @functools.cache
    def load(folder):
        has_images = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        kind = "AutoModelForImageTextToText" if has_images else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
        model.generation_config.eos_token_id = None
        return model, transformers.AutoProcessor.from_pretrained(folder)

    for line in sys.stdin:
        folder, prompt, count = json.loads(line)
        model, processor = load(folder)
        if isinstance(prompt[0], int):
            ids = torch.tensor([prompt])
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        else:
            inputs = processor.apply_chat_template(
                prompt,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        result = model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(result.logits).log_softmax(-1).topk(2).values
        answer = {
            "prompt": inputs["input_ids"][0].tolist(),
            "tokens": result.sequences[0, -count:].tolist(),
            "logprobs": best[:, 0].tolist(),
            "leads": (best[:, 0] - best[:, 1]).tolist(),
        }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
