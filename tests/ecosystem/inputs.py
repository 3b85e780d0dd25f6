"""Writes the tiny model and data that the programs read, so that none needs the network."""

import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = [f"w{number}" for number in range(60)]


def write_inputs(folder):
    _write_model(folder / "model")
    _write_data(folder)


def _write_model(folder):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def _write_data(folder):
    draw = random.Random(0)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.randint(6, 14)))

    def text():
        return {"text": sentence()}

    def preference():
        return {"prompt": sentence(), "chosen": f" {sentence()}", "rejected": f" {sentence()}"}

    for name, row in (("texts", text), ("preferences", preference)):
        (folder / name).mkdir()
        for split, rows in (("train", 64), ("test", 16)):
            (folder / name / f"{split}.jsonl").write_text("".join(f"{json.dumps(row())}\n" for _ in range(rows)))
    # Lightning's demo downloads this file unless it is there.
    (folder / "data").mkdir()
    (folder / "data" / "wikitext-2.txt").write_text("".join(f"{sentence()}\n" for _ in range(106)))
