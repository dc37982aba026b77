"""What a language's name means, for the readers, the filters, the scorer and the published rows alike."""

import contextlib
import functools
import re

from babel import Locale, localedata
from langcodes import Language

# Thai and Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Balinese, kana, Han, Yi, Javanese, and rarer Han.
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f"
    "\u3040-\u30ff\u3400-\u9fff\ua000-\ua48f\ua980-\ua9df\U00020000-\U0003134f]"
)
# Rough, and only for length filters.
_CHARACTERS_A_WORD = {"Hans": 1.5, "Hant": 1.5, "Hani": 1.5, "Jpan": 2.0} | dict.fromkeys(
    ("Thai", "Laoo", "Khmr", "Mymr", "Tibt"), 4.5
)
_SIDES = "src", "tgt", "trg"  # ISO 639 has them too, but here they are the source and the target.


def parse(tag: str) -> Language | None:
    """A tag of BCP 47, with any code of ISO 639: `zho_Hans` and `cmn-Hans` are both `zh-Hans`."""
    if not re.fullmatch(r"(?ai)[a-z]{2,3}([-_][a-z\d]+)*", tag) or tag[:3].lower() in _SIDES:
        return None
    try:
        language = Language.get(tag).prefer_macrolanguage()
    except ValueError:
        return None
    # Corpora make up regions and scripts, as in en_XX. The rest of a tag must be real, or en_notes would be one.
    checked = Language.make(language.language, variants=language.variants, extensions=language.extensions)
    return language if language.language and not language.extlangs and checked.is_valid() else None


@functools.cache
def names_in(code: str) -> dict[str, str]:
    """From what one language calls each of the others, in lower case, to its code."""
    if not localedata.exists(code):
        return {}
    names = Locale(code).languages
    return {str(names[other]).casefold(): other for other in _named_languages() if names.get(other)}


@functools.cache
def _named_languages() -> list[str]:
    return [str(code) for code in Locale("en").languages if "_" not in str(code)]


@functools.cache
def resolve(setting: str) -> Language | None:
    """The language of `data.target_language` or `--language`: a tag, a name in English, or a language's own name."""
    name = setting.strip().casefold()
    for words in (name, name.partition(" (")[0]):  # As in "German (Austria)".
        if language := parse(words) or parse(names_in("en").get(words, "")):
            return language
    if len(name) > 3 or not name.isascii():  # This takes a second, and what is shorter is a made-up suffix.
        for code in _named_languages():
            with contextlib.suppress(KeyError):
                if len(code) == 2 and localedata.exists(code) and Locale(code).languages[code].casefold() == name:
                    return parse(code)
    return parse(re.split("[-_]", name)[0])  # As in de_formal.


@functools.cache
def canonical(setting: str) -> str:
    """One spelling for all that mean the same: `de` for `deu_Latn` and `German`. A made-up variety stays apart."""
    is_made_up = re.fullmatch(r"\w+[-_][\w-]+", setting) and not parse(setting)
    if is_made_up or not (language := resolve(setting)):
        return setting.lower()
    plain = language.update_dict({"script": None})
    return str(plain if script_of(plain) == script_of(language) else language)


def script_of(language: Language | None) -> str:
    """The one that the tag gives, or else the usual one: `Hant` for `zh-TW`."""
    return (language and language.maximize().script) or ""


def same_variety(one: Language, other: Language) -> bool:
    """Whether two tags can name the same text, as `zh-CN` and `zh-Hans` do, but `zh-CN` and `zh-TW` do not."""
    regions_differ = one.territory and other.territory and one.territory != other.territory
    return one.language == other.language and script_of(one) == script_of(other) and not regions_differ


@functools.cache
def characters_a_word(setting: str) -> float | None:
    """For a language that is written without spaces."""
    return _CHARACTERS_A_WORD.get(script_of(resolve(setting)))


def count_words(text: str, setting: str) -> float:
    """Those between spaces. An estimate if the language has none, unless the text has been segmented."""
    words = len(text.split())
    if size := characters_a_word(setting):
        estimate = len(UNSPACED.findall(text)) / size
        if estimate > 1.5 * words:
            return estimate + len(re.findall(r"\w+", UNSPACED.sub(" ", text)))
    return words


def in_english(setting: str) -> str:
    """The name of a language, for a prompt."""
    language = resolve(setting)
    return str(Locale("en").languages.get(language.language or "", setting)) if language else setting
