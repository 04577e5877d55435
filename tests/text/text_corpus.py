"""Texts that tokenizers are compared on."""

import random

PROSE = [
    "The quick brown fox doesn't jump; it's asleep, I'M SURE, and they'LL say we've seen 1234567 of them.",
    "Größere Übungen heißen STRASSE. Voilà où l'été s'achève, cœur naïf. ¿Qué año será mañana?",
    "Zażółć gęślą jaźń. Příliš žluťoučký kůň. İstanbul'da ılık bir gün. Tiếng Việt có nhiều dấu.",
    "Съешь ещё этих мягких булок. Їжак їсть яблуко. Η ΟΔΟΣ είναι στενή. Բարեւ աշխարհ. გამარჯობა.",
    "今天天气很好，我们去公园散步吧。「東京」へ行きます。ｶﾀｶﾅとＡＢＣ１２３。𠮷野家",
    "안녕하세요, 오늘 날씨가 좋네요. \u1112\u1161\u11ab\u1100\u1173\u11af 가\u11a7",
    "مَرْحَبًا بالعالم ١٢٣٤٥، שָׁלוֹם עוֹלָם \u200fمی\u200cخواهم",
    "नमस्ते दुनिया, क़िला १२३। বাংলা ভাষা। தமிழ் மொழி. สวัสดีครับ น้ำ ๑๒๓ བོད་སྐད። ሰላም ᠮᠣᠩ\u180eᠭᠣᠯ",
    "👩‍👩‍👧‍👦 🏳️‍🌈 🇯🇵 👍🏽 ❤️ ∑x² ≤ ½ Ⅷ ① ﬁ ™ ﷺ 𝔘𝔫𝔦 \ufffd \ufeff",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \u2126 \u0344 Z\u0351\u036b\u0343a\u0317\u0318lgo \u0301",
    'def f(x):\n\tif x >= 0x1F:  # ok\r\n        return {"a": [1.5e-3, None]}\n\n\n    </div>//\n',
    "https://example.org/a?b=1&c=%20 CamelCaseHTTPServer snake_case $1,000,000.00 3.14159 2026-01-02",
]
SPACES = [" ", "  ", "\t", "\n", "\n\n", "\r\n", " \n ", "\v", "\x85", "\xa0", "\u2003", "\u2028", "\u3000", "\u180e"]
ODDITIES = ["\0", "\x1c", "\x7f", "\xad", "▁", "▁▁", "Ġ", "<0x41>", "'s", "'S", "'ſ", "<", "<|", "|>", "\U0010ffff"]
BLOCKS = [(0x20, 0x24F), (0x300, 0x36F), (0x370, 0x52F), (0x900, 0x97F), (0x1100, 0x11FF), (0x2000, 0x206F)]
BLOCKS += [(0x3040, 0x30FF), (0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0xFB00, 0xFB4F), (0x1F600, 0x1F64F)]


def texts(added_tokens, count=300, seed=0):
    """Fixed texts, long runs, and `count` seeded mixtures of words, spaces, added tokens and stray characters."""
    rng = random.Random(seed)
    words = " ".join(PROSE).split(" ")
    pieces = [
        lambda: rng.choice(words),
        lambda: " " + rng.choice(words),
        lambda: rng.choice(SPACES),
        lambda: rng.choice(ODDITIES),
        lambda: rng.choice(added_tokens),
        lambda: rng.choice(added_tokens)[:-1],
        lambda: "".join(chr(rng.randint(*rng.choice(BLOCKS))) for _ in range(rng.randint(1, 5))),
    ]
    runs = [unit * 700 for unit in ("a", " ", "\n", "ab", "7", "é", "中", "!", " \n", "\u0301\u0323")]
    mixtures = ["".join(rng.choice(pieces)() for _ in range(rng.randint(1, 20))) for _ in range(count)]
    return ["", *PROSE, *SPACES, *ODDITIES, *runs, *mixtures]
