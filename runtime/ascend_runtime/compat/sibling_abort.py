"""Hand over between two micro-batch threads, and unwind one when the other has ended.

Holds for: vLLM 0.35.0.
Why: a micro-batch that raises wakes its sibling once. The sibling parks again at its
next yield, for ever, and the step hangs.
Remove when: `UBatchRunner` unwinds siblings.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.worker.ubatching import dbo_yield


class _SiblingEndedError(RuntimeError):
    pass


class Handover:
    """The turn-taking of one runner's micro-batch threads."""

    def __init__(self) -> None:
        self._split = False
        self._sibling_ended = False
        self._first_error: BaseException | None = None

    def switch(self) -> None:
        """Let the other micro-batch run until it hands back. Does nothing in an unsplit step."""
        if not self._split:
            return
        if self._sibling_ended:
            raise _SiblingEndedError("The other micro-batch has ended, with fewer layers")
        dbo_yield()
        if self._first_error is not None:
            raise _SiblingEndedError

    @contextlib.contextmanager
    def guarding(self, model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """Yield the model for both threads to call; raise the first error of either."""

        def guarded(**inputs: Any) -> Any:
            try:
                if self._first_error is not None:
                    raise _SiblingEndedError
                return model(**inputs)
            except BaseException as error:
                self._first_error = self._first_error or error
                raise
            finally:
                self._sibling_ended = True

        self._split, self._sibling_ended = True, False
        try:
            yield guarded
        except RuntimeError as summary:
            raise (self._first_error or summary) from None
        finally:
            self._split, self._first_error = False, None
