"""Checkpoints with 4-bit experts. Kimi-K2 has DeepSeek-V3's architecture."""

import make_models
import quantised


def save(target):
    folder = target / "deepseek-v3-w4a8"
    quantised.save(make_models.quantised_configs()["deepseek-v3-w8a8"], folder, expert_bits=4)
    make_models.word_tokenizer().save_pretrained(folder)
