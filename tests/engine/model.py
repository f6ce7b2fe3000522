"""What the engine should answer, in plain Python."""

import math
from dataclasses import dataclass
from itertools import pairwise


def bm25(texts, query, k1=1.2, b=0.75):
    """Scores by key, of the texts that share a token with the query. All are lists of tokens."""
    average = sum(map(len, texts.values())) / max(len(texts), 1)
    scores = {}
    for token in query:
        counts = {key: text.count(token) for key, text in texts.items() if token in text}
        rarity = math.log(1 + (len(texts) - len(counts) + 0.5) / (len(counts) + 0.5))
        for key, count in counts.items():
            weight = count * (k1 + 1) / (count + k1 * (1 - b + b * len(texts[key]) / average))
            scores[key] = scores.get(key, 0) + rarity * weight
    return scores


def inner_product(one, other):
    return sum(x * y for x, y in zip(one, other, strict=True))


def squared_distance(one, other):
    return sum((x - y) ** 2 for x, y in zip(one, other, strict=True))


def cosine(one, other):
    return inner_product(one, other) / (math.hypot(*one) * math.hypot(*other))


MEASURES = {"L2": squared_distance, "IP": inner_product, "COSINE": cosine}


def best_first(scores, metric):
    """The keys in rank order, with ties by key."""
    sign = 1 if metric == "L2" else -1
    return sorted(scores, key=lambda key: (sign * scores[key], key))


def is_close(one, other):
    return math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-6)


@dataclass
class Ranking:
    """The best rows of a search.

    Rows with equal `causes` get their score from the same sum, so they tie on any machine. Others
    whose scores are too close for single precision may come in either order.
    """

    scores: dict
    causes: dict
    metric: str
    limit: int

    def __post_init__(self):
        order = best_first(self.scores, self.metric)
        self.keys = order[: self.limit]
        within_reach = order[: self.limit] + [
            key
            for key in order[self.limit :]
            if is_close(self.scores[key], self.scores[self.keys[-1]])
        ]
        self.is_certain = not any(
            is_close(self.scores[one], self.scores[other])
            and self.causes[one] != self.causes[other]
            for one, other in pairwise(within_reach)
        )

    def accepts(self, hits):
        """Whether these pairs of key and score are a right answer."""
        keys = [key for key, _ in hits]
        if not len(keys) == len(set(keys)) == len(self.keys):
            return False
        if self.is_certain and keys != self.keys:
            return False
        return all(
            is_close(score, self.scores.get(key, math.nan)) and is_close(score, self.scores[due])
            for (key, score), due in zip(hits, self.keys, strict=True)
        )


def fused(branches, limit, k=60):
    """Reciprocal rank fusion of lists of keys."""
    ranks = {}
    for keys in branches:
        for rank, key in enumerate(keys, 1):
            ranks.setdefault(key, []).append(rank)
    scores = {key: sum(1 / (k + rank) for rank in each) for key, each in ranks.items()}
    return Ranking(scores, {key: sorted(each) for key, each in ranks.items()}, "RRF", limit)
