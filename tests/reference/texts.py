"""Model-written text to compare on."""
# ruff: noqa: RUF001, SIM905

import random

SCRIPTS = {
    "Latin": "Ça coûte 12,50 € à Zürich; İstanbul'da ılık, Straße, Tiếng Việt rất đẹp.",
    "Greek": "Ο ΦΟΥΡΝΟΣ ανοίγει στις επτά; Ἀθῆναι, ᾠδή.",
    "Cyrillic": "Пекарня открывается в семь. Ёлка, йод, Україна, Ђорђе.",
    "Armenian": "Հացատունը բացվում է ժամը յոթին և փակվում է ուշ։",
    "Georgian": "საცხობი შვიდ საათზე იხსნება. ᲗᲑᲘᲚᲘᲡᲘ",
    "Hebrew": "המאפייה נפתחת בשבע. שָׁלוֹם עֲלֵיכֶם, בית־ספר",
    "Arabic": "يفتح المخبز في الساعة ٧، أهلاً وَسَهْلًا؟ می‌خواهم ﷲ",
    "Devanagari": "बेकरी सुबह सात बजे खुलती है। किताब, कुत्ता, क़लम, ज़रूर १२३",
    "Bengali": "বেকারি সকাল সাতটায় খোলে। কোন নৌকা",
    "Gurmukhi": "ਬੇਕਰੀ ਸਵੇਰੇ ਸੱਤ ਵਜੇ ਖੁੱਲ੍ਹਦੀ ਹੈ।",
    "Gujarati": "બેકરી સવારે સાત વાગ્યે ખુલે છે.",
    "Tamil": "பேக்கரி காலை ஏழு மணிக்கு திறக்கும். கொடு, போ",
    "Telugu": "బేకరీ ఉదయం ఏడు గంటలకు తెరుస్తారు.",
    "Kannada": "ಬೇಕರಿ ಬೆಳಿಗ್ಗೆ ಏಳು ಗಂಟೆಗೆ ತೆರೆಯುತ್ತದೆ. ಕೋಣೆ",
    "Malayalam": "ബേക്കറി രാവിലെ ഏഴിന് തുറക്കും. പോകൂ",
    "Sinhala": "බේකරිය උදේ හතට විවෘත වේ. ශ්‍රී ලංකා",
    "Thai": "ร้านขนมปังเปิดเจ็ดโมงเช้า น้ำ ๑๒๓",
    "Tibetan": "བཀྲ་ཤིས་བདེ་ལེགས། བོད་ཡིག",
    "Myanmar": "မုန့်ဆိုင် ခုနစ်နာရီ ဖွင့်သည်။",
    "Khmer": "ហាងនំប៉័ងបើកនៅម៉ោងប្រាំពីរ។",
    "Ethiopic": "ዳቦ ቤቱ በሰባት ሰዓት ይከፈታል።",
    "Hangul": "빵집은 아침 일곱 시에 문을 엽니다. 사과, 수건, ㅋㅋ",
    "Han": "面包店早上七点开门。麵包店，「七點」𠮷 \uf900",
    "Kana": "パン屋はごぜん七時にひらきます。ｶﾞｷﾞ、ヴ",
}
AWKWARD = [
    "",
    " ",
    "   two  spaces\t\ttabs \n\n lines\r\n" + " " * 37 + "end  ",
    "e\u0301 a\u0323\u0307 a\u0307\u0323 \u0301alone Z\u0351\u036b\u0343 \u212b \u1e69 1\u20e3",
    "👍🏽 👩\u200d👩\u200d👧 🇰🇷 ❤\ufe0f 🫠 a😀b",
    "nul\0bell\a esc\x1b del\x7f \x85 \x0b\x0c \x1c soft\xadhyphen \ufeff \ufffd \ue000 \u200b",
    "no\xa0break\u2003em\u3000wide\u2028line\u2029paragraph\u202eturned",
    "I'M sure it's John'S, we'LL ſee: 'ſ 'd",
    "1234567 3.14159 ½ ² Ⅷ ０１２  12 ,3",
    "a≠b a+b=c $5 ^_^ `x` |y| ~z ©®™ § « » — … ¿ \u037e",
    "##ing ## #a ▁ ▁a a▁b ▁▁ Ġa Ċ <0x41>",
    "a" * 100 + " " + "a" * 101 + " " + "é" * 100 + " " + "각" * 34,
    "def f(x):\n    if x:\n\t\treturn {'a': [1, 2]}  # done\n",
    "[CLS] a [SEP] b[SEP]c [sep] [MASK] [UNK] [PAD] [unused1]",
    "<s>a</s> b <s> c</s></s>\n<unk> <s>",
    "<|im_start|>user\n Hi <|im_end|> <|endoftext|><|begin_of_text|>x<|eot_id|><end_of_utterance>",
    "COVID covid19 précovid <e1>a <E1> a <left>  b \u3000<left><right> \n\u2003c<right>",
]
TEXTS = [*SCRIPTS.values(), *AWKWARD]


def mixtures(count):
    """Scraps of those texts, joined at random."""
    rng = random.Random(0)

    def scrap():
        text = rng.choice(TEXTS)
        start = rng.randrange(len(text) + 1)
        return text[start : start + rng.randrange(1, 24)]

    return ["".join(scrap() for _ in range(rng.randrange(1, 8))) for _ in range(count)]


def every_character():
    """Each within a word and after a space, in all planes that have any assigned."""
    points = [*range(0xD800), *range(0xE000, 0x33500), *range(0xE0000, 0xE0200), 0xF0000, 0x10FFFF]
    for start in range(0, len(points), 64):
        yield " ".join(f"a{chr(point)}b {chr(point)}" for point in points[start : start + 64])


_PLACES = "bakery library pool museum pharmacy gym cinema market station bank zoo school".split()
_PLACES += "clinic garage theatre hotel laundry bookshop café harbour".split()
_FACTS = {
    "When does the {} open?": "The {} opens at seven every morning.",
    "Where is the {}?": "You will find the {} behind the town hall, on Mill Street.",
    "Can I park at the {}?": "Parking at the {} is free on Sundays.",
    "Who runs the {}?": "Since 2009 the {} has been managed by Ms. Okafor and her two sons.",
    "Are dogs allowed in the {}?": "Pets must wait outside the {}, except for guide dogs.",
}


def queries():
    """A hundred, each with ten documents: five about its place, and five about the next."""
    for place, other in zip(_PLACES, [*_PLACES[1:], _PLACES[0]], strict=True):
        documents = [fact.format(each) for each in (place, other) for fact in _FACTS.values()]
        for question in _FACTS:
            yield question.format(place), documents
