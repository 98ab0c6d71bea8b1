"""Requests with known answers, and the comparison that every equality test makes."""

import random
from dataclasses import replace

from tests.engine.instance import Request


def tolerance(model):
    # MLA prefill casts to bfloat16, with or without us.
    return 2e-2 if "deepseek" in model.name else 1e-4


class Workloads:
    def __init__(self, instance, model, oracle, seed):
        self.instance, self.model, self._oracle = instance, model, oracle
        self.random = random.Random(seed)
        self._answers = {}

    def tokens(self, count):
        return [self.random.randrange(3, 512) for _ in range(count)]

    def request(self, length, count=4, prefix=(), **options):
        """A random prompt whose next `count` tokens do not hang on rounding."""
        while True:
            prompt = [*prefix, *self.tokens(length - len(prefix))]
            answer = self._oracle.answer(self.model, prompt, count)
            if answer.decided(tolerance(self.model)) == answer and self._is_steady(answer):
                self._answers[tuple(prompt)] = answer
                return Request(prompt, count, **options)

    def _is_steady(self, answer):
        if "deepseek" not in self.model.name:
            return True
        return self._oracle.bfloat16_error(self.model, answer) < 0.75 * tolerance(self.model)

    def random_mix(self, size, ranks):
        """Staggered arrivals, long and short prompts, a shared prefix, a repeat and an abort."""
        pick, prefix = self.random, self.tokens(130)
        requests = []
        for _ in range(size):
            shared = prefix if pick.random() < 0.3 else ()
            length = len(shared) + pick.choice([1, 2, pick.randint(3, 40), pick.randint(100, 400)])
            options = {"rank": pick.randrange(ranks), "after": pick.choice([0, 0, 2, 7])}
            requests.append(self.request(length, pick.randint(1, 5), shared, **options))
        aborted = self.request(20, 6, rank=pick.randrange(ranks), abort_after=2)
        return [*requests, replace(requests[0], after=9), aborted]

    def run(self, requests, *, split=True, replay=False):
        """The results from a cold cache, and the steps of the first rank."""
        self.instance.call("reset_prefix_cache")
        split = split and self.instance.layout.dbo
        self.instance.rpc("set_thresholds", *((2, 2) if split else ()))
        self.instance.rpc("allow_replay", replay)
        self.instance.rpc("forget_steps")
        results = self.instance.generate(requests)
        assert [result.error for result in results] == [None] * len(requests), (
            self.instance.first_error()
        )
        return results, self.instance.rpc("take_steps")[0]

    def wrong(self, requests, results):
        """The requests whose tokens or log-probabilities are not transformers'."""
        found = []
        for request, result in zip(requests, results, strict=True):
            answer = self._answers[tuple(request.prompt)]
            count = len(result.tokens) if request.abort_after else request.count
            if result.tokens != answer.tokens[:count] or not self._close(result, answer):
                found.append((len(request.prompt), result, answer.tokens, answer.logprobs))
        return found

    def _close(self, one, other):
        pairs = zip(one.logprobs, other.logprobs, strict=False)
        return all(abs(a - b) <= tolerance(self.model) for a, b in pairs)

    def check(self, requests):
        """Split and unsplit runs both equal transformers, and each other. Returns the split
        steps."""
        whole, whole_steps = self.run(requests, split=False)
        halved, steps = self.run(requests)
        assert self.wrong(requests, whole) == []
        assert self.wrong(requests, halved) == []
        assert all(map(self._close, whole, halved))
        assert all(len(step["stages"]) == 1 for step in whole_steps)
        split_steps = [step for step in steps if len(step["stages"]) == 2]
        assert split_steps
        return split_steps

    def replays(self):
        """Each rank's counts of unsplit and split replays: attention's first, then the FFN's."""
        layout = self.instance.layout
        ranks = [("attention", rank) for rank in range(layout.data * layout.tensor)]
        ranks += [("ffn", rank) for rank in range(layout.ffn)]
        return [
            [
                self.instance.metric(side, "graph_replays_total", rank, split=split)
                for split in ("false", "true")
            ]
            for side, rank in ranks
        ]

    def check_replay(self, requests):
        """A run with graphs equals an eager one and transformers. Returns its steps."""
        eager, eager_steps = self.run(requests, split=False)
        before = self.replays()
        replayed, steps = self.run(requests, replay=True)
        assert self.wrong(requests, eager) == []
        assert self.wrong(requests, replayed) == []
        assert all(map(self._close, eager, replayed))
        assert {step["mode"] for step in eager_steps} == {"eager"}
        assert all(step["trace"] == [] for step in steps if step["mode"] == "replay")
        split = self.instance.layout.dbo
        assert all(
            now[split] > then[split] for then, now in zip(before, self.replays(), strict=True)
        )
        return steps
