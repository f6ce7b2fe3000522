"""Seeded rows and queries for the embedded benchmark, and numpy's check of the answers."""

import re
from typing import NamedTuple

import numpy as np

DIMENSION, VOCABULARY = 384, 50_000
YEARS, SINCE = (2000, 2025), 2015  # The filter `year >= SINCE` keeps two rows in five.
LIMIT, CANDIDATES, RRF_K = 10, 50, 60
_ROUNDING = 1e-5  # Cosines this close may change places when float32 sums in another order.
_ONSETS = "b br c ch cl d f fl g gr h l m n p pl pr r s sh st t th tr v w"
_RIMES = "a al an ar e el en er es i ic in is o ol on or u um ur"


class WrongAnswer(Exception):
    pass


class Query(NamedTuple):
    vector: np.ndarray
    text: str


class Row(NamedTuple):
    id: int
    title: str
    body: str
    year: int
    dense: np.ndarray


def _vocabulary(random):
    """Words that can be pronounced. As in a language, the short ones are the frequent ones."""
    syllables = [onset + rime for onset in _ONSETS.split() for rime in _RIMES.split()]
    words = {}
    while len(words) < VOCABULARY:
        length = 1 if len(words) < 100 else 2 if len(words) < 20_000 else 3
        words["".join(syllables[each] for each in random.integers(len(syllables), size=length))] = 1
    return np.array(list(words), object)


class Corpus:
    """The rows that every contender holds. A row's key is its position."""

    def __init__(self, size):
        self._random = random = np.random.default_rng(0)
        self._words = _vocabulary(random)
        zipf = np.cumsum(1 / np.arange(1, VOCABULARY + 1))
        self._cumulative = zipf / zipf[-1]
        self.size = size
        self.titles = [" ".join(self._draw(6)).capitalize() for _ in range(size)]
        self.bodies = [self._body() for _ in range(size)]
        self.years = random.integers(*YEARS, size, np.int32)
        self.vectors = self._unit_vectors(size)

    def _draw(self, count):
        return self._words[self._cumulative.searchsorted(self._random.random(count))].tolist()

    def _body(self):
        words = self._draw(self._random.integers(40, 81))
        sentences = [words[start : start + 14] for start in range(0, len(words), 14)]
        for sentence in sentences:
            if len(sentence) > 8:
                sentence[5] += ","
        return " ".join(" ".join(each).capitalize() + "." for each in sentences)

    def _unit_vectors(self, count):
        vectors = self._random.standard_normal((count, DIMENSION), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def row(self, key):
        return Row(key, self.titles[key], self.bodies[key], int(self.years[key]), self.vectors[key])

    def some_key(self):
        return int(self._random.integers(self.size))

    def query(self):
        """A new query of four words, from one in a tenth or more of the rows to a rare one."""
        ranks = self._random.integers([10, 50, 500, 5000], [50, 500, 5000, VOCABULARY])
        return Query(self._unit_vectors(1)[0], " ".join(self._words[ranks]))

    def add_best_matches(self, queries):
        """Adds a row for each query, which a search can miss only if it misses the write."""
        first = len(self.titles)
        self.titles += [each.text.capitalize() for each in queries]
        self.bodies += [f"{self._body()} {each.text.capitalize()}." for each in queries]
        self.years = np.append(self.years, np.full(len(queries), SINCE, np.int32))
        self.vectors = np.vstack([self.vectors, *(each.vector for each in queries)])
        return [self.row(key) for key in range(first, len(self.titles))]

    def scan(self, query, rows, limit, *, filtered):
        """The keys of the nearest among the first `rows` rows, and the cosines of them all."""
        cosines = self.vectors[:rows] @ query.vector
        if filtered:
            cosines[self.years[:rows] < SINCE] = -np.inf
        best = np.argpartition(cosines, -limit)[-limit:]
        return best[np.argsort(-cosines[best])], cosines

    def check_rows(self, hits, count=LIMIT):
        """Each hit starts with a key, a title and a year. Returns the keys."""
        keys = [hit[0] for hit in hits]
        if len(keys) != count or len(set(keys)) != count:
            raise WrongAnswer(f"expected {count} different rows, and got the keys {keys}")
        for key, title, year, *_ in hits:
            if (title, year) != (self.titles[key], self.years[key]):
                raise WrongAnswer(f"row {key} came with the values of another")
        return keys

    def check_nearest(self, query, rows, hits):
        keys = self.check_rows(hits)
        best, cosines = self.scan(query, rows, LIMIT, filtered=True)
        if not np.allclose(cosines[keys], cosines[best], rtol=0, atol=_ROUNDING):
            raise WrongAnswer(f"the nearest rows are {best.tolist()}, not {keys}")

    def check_hybrid(self, query, rows, hits):
        """Each score must be the RRF share of numpy's rank, plus at most one for matching words.

        The order within the text branch is left open, as BM25 ties often.
        """
        keys, words = self.check_rows(hits), set(query.text.split())
        best, cosines = self.scan(query, rows, CANDIDATES + 1, filtered=False)
        shares = np.append(1 / (RRF_K + np.arange(1, CANDIDATES + 1)), 0)
        scores = {key: score for key, _, _, score in hits}
        by_words = 0
        for key, score in scores.items():
            dense = shares[abs(cosines[best] - cosines[key]) <= _ROUNDING] if key in best else 0
            if np.isclose(score, dense).any():
                continue
            matches = words.intersection(re.findall(r"\w+", self.bodies[key].lower()))
            if not (matches and np.isclose(score, np.add.outer(dense, shares[:-1])).any()):
                raise WrongAnswer(f"no ranks give row {key} the score {score}")
            by_words += 1
        if not by_words:
            raise WrongAnswer(f"none of {keys} was found by its words")
        # A share is compared from one rank further down, in case rounding swapped two rows.
        if missing := set(best[:-1][shares[1:] > min(scores.values()) + 1e-6].tolist()) - set(keys):
            raise WrongAnswer(f"the near rows {sorted(missing)} are missing from {keys}")
