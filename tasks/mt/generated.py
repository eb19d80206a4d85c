"""Toy pairs made by rule, for trying things out: Spanish-like sentences, with adjectives after their nouns."""

import random

PAIRS = {"train": 6000, "valid": 200, "test": 200}
_NOUNS = {
    "gato": "cat",
    "perro": "dog",
    "lobo": "wolf",
    "oso": "bear",
    "pato": "duck",
    "toro": "bull",
    "mono": "monkey",
    "zorro": "fox",
    "conejo": "rabbit",
    "caballo": "horse",
}
_ADJECTIVES = {
    "rojo": "red",
    "negro": "black",
    "blanco": "white",
    "viejo": "old",
    "alto": "tall",
    "lento": "slow",
    "gordo": "fat",
    "bueno": "good",
}
_VERBS = {"mira": "watches", "sigue": "follows", "busca": "seeks", "oye": "hears", "ayuda": "helps", "llama": "calls"}
_ARTICLES = {"el": "the", "este": "this", "ese": "that", "mi": "my"}


def _phrase(generator: random.Random) -> tuple[list[str], list[str]]:
    article, noun = (generator.choice(list(words)) for words in (_ARTICLES, _NOUNS))
    adjectives = generator.sample(list(_ADJECTIVES), generator.randint(0, 1))
    return [article, noun, *adjectives], [_ARTICLES[article], *map(_ADJECTIVES.__getitem__, adjectives), _NOUNS[noun]]


def generated_pairs(split: str) -> list[tuple[str, str]]:
    """No sentence is in two splits."""
    generator = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < sum(PAIRS.values()):
        subject, verb, victim = _phrase(generator), generator.choice(list(_VERBS)), _phrase(generator)
        pairs[" ".join([*subject[0], verb, *victim[0]])] = " ".join([*subject[1], _VERBS[verb], *victim[1]])
    start = sum(PAIRS[each] for each in list(PAIRS)[: list(PAIRS).index(split)])
    return list(pairs.items())[start : start + PAIRS[split]]
