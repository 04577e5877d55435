"""Holds the tokenizer to `tokenizers` and transformers."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from text_corpus import PROSE, texts
from text_driver import TINY, Driver
from tokenizer_styles import STYLES
from tokenizers import Tokenizer
from transformers import AutoTokenizer


def assert_same_tokenizer(folder, reference, count=300):
    """`reference` is a tokenizers.Tokenizer."""
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    with Driver() as quire:
        assert quire("load", folder=str(folder)) == max(reference.get_vocab().values()) + 1
        for number, text in enumerate(texts(added, count)):
            special = number % 2 == 0
            ids = reference.encode(text, add_special_tokens=special).ids
            assert quire("encode", text=text, add_special_tokens=special) == ids, ascii(text)
            for skip in (False, True):
                decoded = reference.decode(ids, skip_special_tokens=skip)
                assert quire("decode", ids=ids, skip_special_tokens=skip) == decoded, ascii(text)


@pytest.mark.parametrize("style", STYLES)
def test_trained_styles_equal_tokenizers(style, tmp_path):
    reference = STYLES[style]()
    reference.save(str(tmp_path / "tokenizer.json"))
    assert_same_tokenizer(tmp_path, reference)


def test_tiny_model_equals_transformers():
    assert_same_tokenizer(TINY, AutoTokenizer.from_pretrained(TINY).backend_tokenizer, count=1500)


def test_real_model_equals_tokenizers_and_transformers():
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"]))
    assert_same_tokenizer(folder, Tokenizer.from_file(str(folder / "tokenizer.json")), count=1500)
    reference = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": PROSE[1]}]
    with Driver() as quire:
        quire("load", folder=str(folder))
        prompt = quire("chat", messages=chat, add_generation_prompt=True)
        assert quire("encode", text=prompt) == reference.apply_chat_template(chat, add_generation_prompt=True).input_ids


def test_tokens_that_only_the_config_names_equal_transformers(tmp_path):
    trained = STYLES["llama2"]()
    trained.save(str(tmp_path / "tokenizer.json"))
    listed = {id_: token.__getstate__() for id_, token in trained.get_added_tokens_decoder().items()}
    listed[trained.get_vocab_size()] = {"content": "<only in the config>", "special": True, "normalized": False}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "<unk>", "added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_tokenizer(tmp_path, AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer)


def test_joined_merges_load_and_truncation_and_padding_are_ignored(tmp_path):
    reference = STYLES["qwen3.5"]()
    saved = Tokenizer.from_str(reference.to_str())
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    spec = json.loads(saved.to_str())
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same_tokenizer(tmp_path, reference, count=20)


def test_arbitrary_ids_decode_as_in_tokenizers():
    reference = Tokenizer.from_file(str(TINY / "tokenizer.json"))
    rng = random.Random(0)
    with Driver() as quire:
        size = quire("load", folder=str(TINY))
        for _ in range(500):
            ids = [rng.randrange(rng.choice([256, size + 500])) for _ in range(12)]
            assert quire("decode", ids=ids) == reference.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("style", ["llama2", "gemma3", "llama3-glm4"])
def test_output_continues_its_prompt_at_any_token(style, tmp_path):
    reference = STYLES[style]()
    reference.save(str(tmp_path / "tokenizer.json"))
    ids = reference.encode("The  cat 🙂 sat 𠮷 on ᚠᚢ.").ids
    with Driver() as quire:
        quire("load", folder=str(tmp_path))
        for cut in range(len(ids)):
            head = quire("decode", ids=ids[:cut], skip_special_tokens=True).removesuffix("\ufffd")
            tail = quire("decode", prompt=ids[:cut], ids=ids[cut:], skip_special_tokens=True)
            assert head + tail == reference.decode(ids)
