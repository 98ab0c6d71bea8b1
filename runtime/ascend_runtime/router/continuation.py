"""Resume a stream by moving the tokens sent so far into the prompt."""

from array import array

from ascend_runtime.kube import Object
from ascend_runtime.router.bodies import Inference
from ascend_runtime.router.errors import HandedBackError, RequestError
from ascend_runtime.router.transcript import Detokenize, Transcript, event_of


class Continuation(Transcript):
    def __init__(self, inference: Inference) -> None:
        super().__init__(inference)
        self._prompt_ids = array("i")
        self._output_ids = array("i")
        # Later tokens have shown no text, being half a character, say. They are generated again.
        self._shown = 0
        # The last of these came with text, but may still be half a character.
        self._doubtful = 0
        self._carried = 0
        self._ids_missing = False

    async def _next_request(self, detokenize: Detokenize) -> Inference:
        if self._ids_missing or not self._prompt_ids:
            message = "Decode handed the request back, but gave no token ids to continue from."
            raise RequestError(502, "cannot_resume", message)
        del self._output_ids[self._shown :]
        # After a prompt that ends inside a character, vLLM emits the whole prompt as output.
        while self._doubtful and (await detokenize(self._output_ids.tolist())).endswith("\ufffd"):
            self._output_ids.pop()
            self._doubtful -= 1
            self._shown -= 1
        self._doubtful = 0
        self.tokens = self._carried = self._shown
        return self._inference.continued(self._prompt_ids.tolist(), self._output_ids.tolist())

    def _take(self, chunk: Object, output: list[bytes]) -> None:
        prompt_ids = chunk.pop("prompt_token_ids", None)
        if self._carried and (usage := chunk.get("usage")):
            self._correct(usage)
        if not chunk.get("choices"):
            output.append(event_of(chunk))
            return
        choice = chunk["choices"][0]
        prompt_ids = choice.pop("prompt_token_ids", None) or prompt_ids
        if prompt_ids and not self._prompt_ids:
            self._prompt_ids.extend(prompt_ids)
        handed_back = self._is_handed_back(choice)
        delta = choice.get("delta")
        if delta and delta.get("role") and not delta.get("content"):
            if not self._resubmitted:
                output.append(event_of(chunk))
            return

        shows_text = choice.get("text") if delta is None else any(delta.values())
        if ids := choice.pop("token_ids", None):
            self._output_ids.extend(ids)
            self.tokens += len(ids)
        elif not handed_back:
            self._ids_missing = True
            self.tokens += 1
        if shows_text:
            if ids:
                self._doubtful = len(ids) - 1
            else:
                self._doubtful += len(self._output_ids) - self._shown
            self._shown = len(self._output_ids)
        if handed_back:
            if shows_text:
                choice["finish_reason"] = choice["stop_reason"] = None
                output.append(event_of(chunk))
            raise HandedBackError
        output.append(event_of(chunk))

    def _correct(self, usage: Object) -> None:
        usage["prompt_tokens"] -= self._carried
        usage["completion_tokens"] += self._carried
        details = usage.get("prompt_tokens_details") or {}
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
