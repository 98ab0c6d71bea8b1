"""What vLLM's reasoning parsers make of an answer that is continued from its token ids.

The router trusts a parser that resumes in the field where the stream stopped. After content it
takes all text for content, and after reasoning it replays a stream that resumes in content.
"""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

WORDS = [" ask", " hm", " so", " well", " yes", " indeed", " done"]
THINK, MM_THINK = ("<think>", "</think>"), ("<mm:think>", "</mm:think>")
PARSERS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "kimi_k2"), THINK),
    **dict.fromkeys(("minimax_m2", "qwen3", "step3p5"), THINK),
    "minimax_m3": MM_THINK,
    "seed_oss": ("<seed:think>", "</seed:think>"),
}
REQUEST = ChatCompletionRequest(messages=[{"role": "user", "content": "ask"}])


def parse(name, tokenizer, prompt, output):
    """The field and text of each piece, with the number of tokens that it took to get there."""
    settings = {"thinking": True, "enable_thinking": True}
    parser = ParserManager.get_parser(reasoning_parser_name=name)(
        tokenizer, None, chat_template_kwargs=settings
    )
    prompt_ids, pieces = tokenizer.convert_tokens_to_ids(prompt), []
    for count, word in enumerate(output, 1):
        ids = tokenizer.convert_tokens_to_ids([word])
        delta = parser.parse_delta(word, ids, REQUEST, prompt_ids, finished=count == len(output))
        fields = [field for field in ("reasoning", "content") if getattr(delta, field, None)]
        pieces += [(field, getattr(delta, field), count) for field in fields]
    return pieces


def texts(pieces):
    return [
        "".join(text for own, text, _ in pieces if own == field).split()
        for field in ("reasoning", "content")
    ]


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_that_resumes_loses_no_text_and_keeps_to_its_first_field(name):
    start, end = PARSERS[name]
    vocabulary = {word: index for index, word in enumerate([*WORDS, start, end])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, unk_token=WORDS[0]))
    )
    prompt, output = WORDS[:1], [start, *WORDS[1:4], end, *WORDS[4:]]
    whole = parse(name, tokenizer, prompt, output)
    assert texts(whole) == [["hm", "so", "well"], ["yes", "indeed", "done"]]
    for sent, (field, _, cut) in enumerate(whole[:-1], 1):
        rest = parse(name, tokenizer, prompt + output[:cut], output[cut:])
        if field == "content":
            rest = [(field, text, count) for _, text, count in rest]
        elif rest[0][0] == "content":
            assert name == "minimax_m3" or output[cut] == end
            continue
        assert texts(whole[:sent] + rest) == texts(whole)
