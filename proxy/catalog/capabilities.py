"""What a release of Milvus can do."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Capabilities:
    version: str
    filter_templates: bool  # takes {name} with values beside the expression
    pattern_templates: bool  # also as the pattern of LIKE and the text of text_match
    negated_templates: bool  # also under `not`, where older releases leave them unfilled
    icu: bool  # has the icu tokenizer and the regex filter
    phrase_match: bool
    null_vectors: bool
    adds_fields: bool
    rerank_functions: bool  # has rerankers besides rrf and weighted
    truncates: bool
    own_keys: bool  # takes keys from the client for an auto_id field, and keeps them in an upsert
    nonfinite: bool  # takes NaN and infinity in a scalar field
    json_null: bool  # has `is null` on a JSON path
    empty_json: bool  # tells [], {} and {"a": null} from a missing key
    json_mismatch: bool  # a test of a JSON value of another type is false, and not unknown

    @property
    def sees_containers(self) -> bool:
        """Whether its filters find every JSON array and object, and nothing else with them."""
        return self.json_null and self.empty_json and self.json_mismatch
