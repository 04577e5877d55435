"""Small tokenizers, trained on the spot, with the stages that each model family uses."""

import json

from text_corpus import PROSE
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
LLAMA3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{BLANKS}"
QWEN35 = rf"{CONTRACTIONS}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def finish(tokenizer, template):
    tokenizer.add_special_tokens(["<s>", "</s>", "<|turn|>", "<|turn|>end"])
    tokenizer.add_tokens(
        [
            AddedToken("<think>", normalized=False),
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("fox", single_word=True, normalized=False),
            AddedToken("<café>", normalized=True),
        ]
    )
    ids = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(single=template, special_tokens=ids)]
    )
    return tokenizer


def byte_level(*splits, normalizer=None, template="$A", ignore_merges=False, **options):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    last = pre.ByteLevel(**{"add_prefix_space": False, "use_regex": False, **options})
    tokenizer.pre_tokenizer = pre.Sequence([*splits, last])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=1200, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([*PROSE, " " * 9, "aaaaaaa"], trainer)
    if ignore_merges:  # Leaves words that no merge can reach.
        spec = json.loads(tokenizer.to_str())
        del spec["model"]["merges"][-200:]
        tokenizer = Tokenizer.from_str(json.dumps(spec))
    return finish(tokenizer, template)


def byte_fallback(normalizer=None, pre_tokenizer=None, strip=True, fallback=True):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.Metaspace()
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=reserved, show_progress=False)
    tokenizer.train_from_iterator(PROSE[::2], trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in trained["merges"]]

    tokenizer = Tokenizer(
        models.BPE(trained["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=fallback)
    )
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*stages, decoders.Strip(" ", left=1)] if strip else stages)
    return finish(tokenizer, "<s> $A")


def isolate(pattern):
    return pre.Split(Regex(pattern), "isolated")


def split_style(behavior, invert):
    return lambda: byte_level(pre.Split(Regex(r"[\s,e]"), behavior, invert=invert))


MARK_SPACES = normalizers.Replace(" ", "▁")
STYLES = {
    "llama2": lambda: byte_fallback(normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])),
    "mistral": lambda: byte_fallback(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma3": lambda: byte_fallback(MARK_SPACES, pre.Split(" ", "merged_with_previous"), strip=False),
    "llama3-glm4": lambda: byte_level(isolate(LLAMA3), template="<s> $A", ignore_merges=True),
    "qwen3.5": lambda: byte_level(isolate(QWEN35), normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(isolate(TEKKEN), template="<s> $A </s>", ignore_merges=True),
    "prefix-space-nfkc": lambda: byte_level(
        pre.Digits(), normalizer=normalizers.NFKC(), add_prefix_space=True, use_regex=True
    ),
    "unknowns-nfd": lambda: byte_fallback(
        normalizers.Sequence([normalizers.NFD(), normalizers.Replace(Regex(" {2,}"), " ")]),
        pre.Metaspace(),
        fallback=False,
    ),
    **{f"{behavior}-{invert}": split_style(behavior, invert) for behavior in BEHAVIORS for invert in (False, True)},
}
