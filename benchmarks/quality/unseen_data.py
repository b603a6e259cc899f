"""Data that no development workload has. Each is a Debian package, under `$DEBIAN_SHARE`."""

import gzip
import os
import re
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from scipy.io import wavfile
from scipy.signal import resample_poly

TOPICS = ("art", "computers", "definitions", "education", "law", "men-women", "politics")
TOPICS += ("science", "songs-poems", "work")
LETTERS = 12  # in a word, and phonemes in its pronunciation, at most
HERTZ = 16_000


def _shared(path):
    return Path(os.environ.get("DEBIAN_SHARE", "/usr/share"), path)


@cache
def quotations():
    """Pairs of a saying and its topic, from `fortunes`."""
    files = (_shared(f"games/fortunes/{topic}").read_text("utf-8") for topic in TOPICS)
    sayings = (text.split("\n%\n")[:-1] for text in files)
    return [(" ".join(one.split()), topic) for topic, some in enumerate(sayings) for one in some]


@cache
def translations():
    """Pairs of a German sentence and its English one, from Frank Richter's `trans-de-en`."""
    pairs = {}
    for line in _shared("trans/de-en").read_text("utf-8").splitlines():
        german, _, english = line.partition(" :: ")
        for pair in zip(german.split(" | "), english.split(" | "), strict=False):
            if all(re.fullmatch(r"[A-ZÄÖÜ][\w ,\u2019]{15,60}[.?!]", side) for side in pair):
                pairs[pair[0]] = pair[1]
    return list(pairs.items())


@cache
def german():
    """Those German sentences, as bytes."""
    return torch.tensor(list(" ".join(sentence for sentence, _ in translations()).encode()))


@cache
def pronunciations():
    """Letters and phonemes from 1 up, padded with 0: CMU's dictionary, in `pocketsphinx-en-us`."""
    text = _shared("pocketsphinx/model/en-us/cmudict-en-us.dict").read_text()
    entries = [line.split() for line in re.findall(r"(?m)^[a-z]+ .*", text)]
    entries = [(word, rest) for word, *rest in entries if max(len(word), len(rest)) < LETTERS]

    def numbered(sequences):
        numbers = {
            sign: n for n, sign in enumerate(sorted({*[s for q in sequences for s in q]}), 1)
        }
        return torch.tensor([[*map(numbers.get, q), *[0] * (LETTERS - len(q))] for q in sequences])

    return tuple(map(numbered, zip(*entries, strict=True)))


@cache
def glyphs():
    """The 20,000 Chinese characters of GNU `unifont`, as pictures of 16 x 16 from -1 to 1."""
    lines = (line.split(":") for line in _shared("unifont/unifont.hex").read_text().splitlines())
    rows = [list(bytes.fromhex(dots)) for code, dots in lines if 0x4E00 <= int(code, 16) < 0x9C20]
    bits = torch.tensor(rows)[..., None] >> torch.arange(7, -1, -1) & 1
    return bits.view(-1, 1, 16, 16) * 2.0 - 1


@cache
def prompts():
    """Italian telephone prompts and their texts, from `asterisk-core-sounds-it` and its `-wav`."""
    listing = _shared("doc/asterisk-core-sounds-it/core-sounds-it.txt.gz").read_bytes()
    texts = dict(re.findall(r"(?m)^([\w/-]+): *(\w.*\S)", gzip.decompress(listing).decode()))
    folder, found = _shared("asterisk/sounds/it_IT_m_Carlo"), []
    for path in sorted(folder.rglob("*.wav")):
        if text := texts.get(path.relative_to(folder).with_suffix("").as_posix()):
            hertz, sound = wavfile.read(path)
            found.append((torch.tensor(resample_poly(sound / 2**15, HERTZ, hertz)).float(), text))
    return found


@cache
def speech():
    """All those prompts in a row at 8 kHz, in 128 levels of a mu-law."""
    sound = F.avg_pool1d(torch.cat([sound for sound, _ in prompts()])[None], 2)[0].clamp(-1, 1)
    return (63.5 + 63.5 * sound.sign() * (127 * sound.abs()).log1p() / 4.8521).round().long()
