"""Text analysis: the tokens of each analyzer, and the searches and filters that rest on them."""

import json
import random
from itertools import pairwise, product

import psycopg
import pyarrow as pa
import pytest
import tantivy
from pymilvus import DataType

from proxy.engine.analyzers import Analyzer
from proxy.engine.terms import Vocabulary
from tests.engine import model
from tests.engine.calls import assert_ranked, create, failing, field, keys, search, text, vector
from tests.support.engine import embedded_only


def table(db, name, bodies, analyzer=None):
    """Its keys count from 1."""
    call = f"bm25(body, '{analyzer}')" if analyzer else "bm25(body)"
    db.execute(
        f"CREATE TABLE {name} (id int PRIMARY KEY, body text NOT NULL,"
        f" s sparsevec GENERATED ALWAYS AS ({call}) STORED) WITH (enable_match = 'body')"
    )
    db.cursor().executemany(f"INSERT INTO {name} (id, body) VALUES (%s, %s)", enumerate(bodies, 1))


def ranked(db, name, words):
    sql = f"SELECT id, score FROM {name} ORDER BY s <?> %s LIMIT 20"
    return db.execute(sql, [words]).fetchall()


def found(db, name, words):
    return sorted(key for key, _ in ranked(db, name, words))


def matching(db, name, condition, *values):
    sql = f"SELECT id FROM {name} WHERE {condition} ORDER BY id"
    return [key for (key,) in db.execute(sql, values)]


def collection(sdk, name, texts, analyzer=None):
    """Its keys count from 1."""
    create(sdk, name, text=text(analyzer))
    sdk.insert(name, [{"id": key, "text": each} for key, each in enumerate(texts, 1)])


def custom(tokenizer, *filters):
    return {"tokenizer": tokenizer, "filter": list(filters)}


# In SQL


def test_english_ranks_by_stems_and_leaves_out_stop_words(db, name):
    table(db, name, ["the dogs were running", "A dog is in the house", "cats sleep"], "english")
    stems = {1: ["dog", "were", "run"], 2: ["dog", "hous"], 3: ["cat", "sleep"]}
    assert_ranked(ranked(db, name, "dog run"), model.bm25(stems, ["dog", "run"]))
    assert_ranked(ranked(db, name, "The HOUSES"), model.bm25(stems, ["hous"]))
    assert ranked(db, name, "the") == []


@pytest.mark.parametrize("analyzer", ["chinese", "jieba", "icu"])
def test_chinese_words_are_found_in_a_sentence(db, name, analyzer):
    table(db, name, ["我爱北京天安门", "上海的天气很好", "北京的天气很冷"], analyzer)
    assert found(db, name, "北京") == [1, 3]
    assert found(db, name, "天气") == [2, 3]
    assert ranked(db, name, "北京天气")[0][0] == 3
    assert found(db, name, "广州") == []


def test_the_default_analyzer_finds_words_in_any_script(db, name):
    sentences = {
        "北京": "我今天去北京开会。",
        "東京": "私は東京に住んでいます。",
        "コーヒー": "毎朝コーヒーを飲みます",
        "ภาษา": "ฉันชอบเรียนภาษามาก",
        "किताब": "यह किताब बहुत अच्छी है।",
        "कातिब": "वह कातिब था।",  # the same consonants as the word above
        "المدرسة": "ذهب الولد إلى المدرسة، ثم عاد",
        "كَتَبَ": "هو كَتَبَ رسالة",
        "서울": "나는 서울 여행을 좋아한다.",
        "МОСКВА": "Это Москва, столица",
        "CAFÉ": "Un café, merci!",
        "cafe\u0301s": "Deux cafe\u0301s",
        "don't": "We DON'T know.",
        "don": "Quiet flows the Don",
        "3.14": "Pi is about 3.14.",
        "14": "Chapter 3, page 14",
    }
    table(db, name, sentences.values())
    answers = {word: found(db, name, word) for word in sentences}
    assert answers == {word: [key] for key, word in enumerate(sentences, 1)}


def test_the_default_analyzer_counts_neither_spaces_nor_punctuation(db, name):
    table(db, name, ["Red,   green -- (blue)!", "red", "... ?!", "green green"])
    tokens = {1: ["red", "green", "blue"], 2: ["red"], 3: [], 4: ["green", "green"]}
    assert_ranked(ranked(db, name, "red, green!"), model.bm25(tokens, ["red", "green"]))
    assert ranked(db, name, " , ! ") == []


def test_an_analyzer_in_json_is_applied_whole(db, name):
    stemmer = {"type": "stemmer", "language": "french"}
    analyzer = custom("standard", "lowercase", stemmer, "asciifolding")
    table(db, name, ["Les CHEVAUX", "un cheval élégant", "un chien"], json.dumps(analyzer))
    assert found(db, name, "cheval") == [1, 2]
    assert found(db, name, "Élégantes") == [2]


@embedded_only
@pytest.mark.parametrize("analyzer", ["klingon", json.dumps(custom("standard", "klingon"))])
def test_an_unknown_analyzer_is_named_and_makes_no_table(db, sdk, name, analyzer):
    with pytest.raises(psycopg.Error, match="klingon") as caught:
        table(db, name, [], analyzer)
    assert caught.value.sqlstate in ("0A000", "22023")
    assert not sdk.has_collection(name)


def test_sql_matches_words_and_phrases_with_the_analyzer_of_the_column(db, name):
    bodies = ["Dogs running home", "the dog quickly runs", "running dogs", 'a cat\'s "home"']
    table(db, name, bodies, "english")
    assert matching(db, name, "text_match(body, 'DOG')") == [1, 2, 3]
    assert matching(db, name, "NOT text_match(body, 'runs')") == [4]
    assert matching(db, name, "phrase_match(body, 'dog run')") == [1]
    assert matching(db, name, "phrase_match(body, 'dog run', 1)") == [1, 2]
    assert matching(db, name, "phrase_match(body, %s, %s)", "dog run", 2) == [1, 2, 3]
    assert matching(db, name, "NOT phrase_match(body, 'dog run')") == [2, 3, 4]
    assert matching(db, name, "phrase_match(body, %s)", "cat's \"home\\") == [4]
    sql = f"SELECT id FROM {name} WHERE phrase_match(body, 'dog run', 1) ORDER BY s <?> 'home'"
    assert db.execute(f"{sql} LIMIT 5").fetchall() == [(1,)]


# Tokens

SAMPLE = "The Café's dogs don't run 3.14 km_h!"
TOKENS = {
    "no analyzer": (None, SAMPLE, "the|café|s|dogs|don|t|run|3|14|km|h"),
    "standard": ({"type": "standard"}, SAMPLE, "the|café|s|dogs|don|t|run|3|14|km|h"),
    "standard with stop words": (
        {"type": "standard", "stop_words": ["dogs", "_english_"]},
        "The Dogs and the cats",
        "cats",
    ),
    "english": ({"type": "english"}, "The dogs are running in Houses", "dog|run|hous"),
    "english with stop words": (
        {"type": "english", "stop_words": ["dog"]},
        "The dogs are running",
        "run",
    ),
    "chinese": ({"type": "chinese"}, "我爱北京天安门, Milvus!", "我|爱|北京|天安|天安门|Milvus"),
    "chinese with stop words": ({"type": "chinese", "stop_words": ["我"]}, "我爱北京。", "爱|北京"),
    "the standard tokenizer": (custom("standard"), SAMPLE, "The|Café|s|dogs|don|t|run|3|14|km|h"),
    "whitespace": (custom("whitespace"), "The  dog's\trun,\n3.14!", "The|dog's|run,|3.14!"),
    "jieba": (custom("jieba"), "北京天安门, Hi", "北京|天安|天安门|,| |Hi"),
    "jieba in exact mode": (
        custom({"type": "jieba", "mode": "exact"}),
        "北京天安门",
        "北京|天安门",
    ),
    "jieba with words of one's own": (
        custom({"type": "jieba", "dict": ["结巴分词器"], "mode": "exact", "hmm": False}),
        "结巴分词器中文",
        "结巴分词器|中|文",
    ),
    "icu": (custom("icu"), "Don't pay 3.14, 北京!", "Don't| |pay| |3.14|,| |北京|!"),
    "icu after an emoji": (custom("icu"), "😀 a 𠮷 bc", "😀| |a| |𠮷| |bc"),
    "lowercase": (custom("whitespace", "lowercase"), "ÉCOLE Straße МИР", "école|straße|мир"),
    "asciifolding": (
        custom("whitespace", "asciifolding"),
        "Café Straße Łódź œuf 北京",
        "Cafe|Strasse|Lodz|oeuf|北京",
    ),
    "alphanumonly": (custom("whitespace", "alphanumonly"), "abc A1 café a-b 北京 42", "abc|A1|42"),
    "cnalphanumonly": (custom("whitespace", "cnalphanumonly"), "北京 A1 ! мир の", "北京|A1"),
    "cncharonly": (custom("whitespace", "cncharonly"), "北京 A1 ! の 𠮷", "北京|𠮷"),
    "removepunct": (custom("icu", "removepunct"), "Hi, don't pay 3.14 北京。", "Hi|pay|北京"),
    "an English stemmer": (
        custom("standard", {"type": "stemmer", "language": "english"}),
        "running ponies the",
        "run|poni|the",
    ),
    "a German stemmer": (
        custom("standard", "lowercase", {"type": "stemmer", "language": "german"}),
        "Häuser Katzen",
        "haus|katz",
    ),
    "stop": (custom("standard", {"type": "stop", "stop_words": ["a"]}), "a A the", "A|the"),
    "a stop list by name": (
        custom("standard", {"type": "stop", "stop_words": ["_english_", "dog"]}),
        "the dog and cat",
        "cat",
    ),
    "length, in bytes": (
        custom("standard", {"type": "length", "max": 4}),
        "a four fives éé ééé",
        "a|four|éé",
    ),
    "regex": (custom("standard", {"type": "regex", "expr": "^a|s$"}), "tests at cat", "tests|at"),
    "regex with classes": (
        custom("whitespace", {"type": "regex", "expr": r"[\p{L}\p{N}]"}),
        "-é- ... 7 +",
        "-é-|7",
    ),
    "filters in their order": (
        custom("standard", {"type": "stop", "stop_words": ["the"]}, "lowercase"),
        "The the End",
        "the|end",
    ),
}


@pytest.mark.parametrize(("analyzer", "words", "tokens"), TOKENS.values(), ids=TOKENS)
def test_an_analyzer_gives_the_tokens_that_a_server_gives(sdk, analyzer, words, tokens):
    assert sdk.run_analyzer(words, analyzer).tokens == tokens.split("|")


def test_the_analyzer_of_a_field_can_be_run_on_several_texts(sdk, name):
    create(sdk, name, text=text({"type": "english"}))
    results = sdk.run_analyzer(["Dogs ran", "", "the"], collection_name=name, field_name="text")
    assert [each.tokens for each in results] == [["dog", "ran"], [], []]


UNSUPPORTED = {
    "an unknown built-in": {"type": "klingon"},
    "an unknown tokenizer": custom("klingon"),
    "a tokenizer that only a server has": custom({"type": "lindera", "dict_kind": "ipadic"}),
    "an unknown filter": custom("standard", "klingon"),
    "a filter that only a server has": custom(
        "standard", {"type": "decompounder", "word_list": ["a"]}
    ),
    "a look-ahead": custom("standard", {"type": "regex", "expr": "^(?!test)"}),
    "an unknown key": {"tokenizer": "standard", "filters": ["lowercase"]},
    "filters beside a built-in": {"type": "english", "filter": ["asciifolding"]},
    "a tokenizer beside a built-in": {"type": "english", "tokenizer": "whitespace"},
    "stop words beside a tokenizer": {"tokenizer": "standard", "stop_words": ["a"]},
    "a least length": custom("standard", {"type": "length", "max": 9, "min": 2}),
}
INVALID = {
    "filters without a tokenizer": {"filter": ["lowercase"]},
    "filters that are no list": {"tokenizer": "standard", "filter": "lowercase"},
    "an unknown mode of jieba": custom({"type": "jieba", "mode": "klingon"}),
    "a stemmer without a language": custom("standard", {"type": "stemmer"}),
    "a stemmer for no language": custom("standard", {"type": "stemmer", "language": "klingon"}),
    "a length without a maximum": custom("standard", {"type": "length"}),
    "stop words that are no list": custom("standard", {"type": "stop", "stop_words": "the"}),
    "stop words that are no text": custom("standard", {"type": "stop", "stop_words": [1]}),
    "a broken regex": custom("standard", {"type": "regex", "expr": "("}),
}


@embedded_only
@pytest.mark.parametrize("case", UNSUPPORTED | INVALID)
def test_an_analyzer_that_would_not_be_applied_whole_is_refused(sdk, name, case):
    code, analyzer = (1100, INVALID[case]) if case in INVALID else (10, UNSUPPORTED[case])
    with failing(code):
        create(sdk, name, text=text(analyzer))
    assert not sdk.has_collection(name)
    with failing(code):
        sdk.run_analyzer("words", analyzer)


@pytest.mark.parametrize("tokenizer", ["icu", "standard", "whitespace", "jieba"])
@pytest.mark.parametrize(
    "filters", [[], ["lowercase"], ["lowercase", "removepunct"], ["removepunct", "lowercase"]]
)
def test_a_column_gets_the_terms_that_each_text_gets_alone(tokenizer, filters):
    parts = [*"aB1Σİ'_.,;:!?  ", "Word", "3.14", "中文", "ภาษา", "א", ".\u0301"]
    generator = random.Random(0)
    texts = ["".join(generator.choices(parts, k=8)) for _ in range(500)]
    vocabulary = Vocabulary(Analyzer(custom(tokenizer, *filters)))
    whole = vocabulary.occurrences(pa.array(texts))
    for row, each in enumerate(texts):
        tokens, own = vocabulary.tokens(each), whole.rows == row
        assert whole.terms[own].tolist() == [vocabulary.number(term) for term, _ in tokens], each
        assert len(set(whole.positions[own] - [at for _, at in tokens])) <= 1, each


def test_a_custom_analyzer_without_lowercase_keeps_case(sdk, name):
    collection(sdk, name, ["Apple pie", "apple tree"], custom("standard"))
    assert [key for key, _ in search(sdk, name, "words", "Apple")] == [1]
    assert keys(sdk, name, "text_match(text, 'apple')") == [2]


# Filters


def test_text_match_wants_any_of_its_words(sdk, name):
    collection(sdk, name, ["Dogs running", "a cat runs", "the birds", ""], {"type": "english"})
    assert keys(sdk, name, "text_match(text, 'run')") == [1, 2]
    assert keys(sdk, name, "TEXT_MATCH(text, 'bird, DOG')") == [1, 3]
    assert keys(sdk, name, "text_match(text, 'dog') and text_match(text, 'ran running')") == [1]
    assert keys(sdk, name, "not text_match(text, 'cats')") == [1, 3, 4]
    assert keys(sdk, name, "text_match(text, 'the')") == []
    assert keys(sdk, name, "text_match(text, {w})", filter_params={"w": "cats"}) == [2]


def test_each_field_matches_by_its_own_analyzer_and_null_never_matches(sdk, name):
    fields = {
        "stems": text({"type": "english"}, nullable=True),
        "exact": text(custom("whitespace")),
    }
    create(sdk, name, v=vector(), **fields)
    rows = [(1, "Dogs bark", "Dogs bark"), (2, None, "dog"), (3, "cat", "cat")]
    sdk.insert(name, [{"id": k, "stems": a, "exact": b, "v": [k, 0]} for k, a, b in rows])
    assert keys(sdk, name, "text_match(stems, 'dog')") == [1]
    assert keys(sdk, name, "text_match(exact, 'dog')") == [2]
    assert keys(sdk, name, "not text_match(stems, 'dog')") == [3]
    assert keys(sdk, name, "not phrase_match(stems, 'dog bark')") == [3]
    assert search(sdk, name, "v", [0, 0], filter="text_match(stems, 'cats')") == [(3, 9)]


@pytest.mark.parametrize("function", ["text_match", "phrase_match"])
def test_a_field_without_an_analyzer_is_matched_by_the_standard_one(sdk, name, function):
    create(sdk, name, label=field(DataType.VARCHAR, max_length=9), v=vector())
    sdk.insert(name, [{"id": 1, "label": "a b", "v": [0, 0]}])
    assert keys(sdk, name, f"{function}(label, 'A b')") == [1]


def test_matches_follow_writes(sdk, name):
    collection(sdk, name, ["red fox", "red hen", "fox red"])
    assert keys(sdk, name, "phrase_match(text, 'red fox')") == [1]
    sdk.flush(name)
    sdk.upsert(name, [{"id": 1, "text": "grey wolf"}, {"id": 2, "text": "a red fox"}])
    sdk.delete(name, filter="phrase_match(text, 'fox red')")
    assert keys(sdk, name, "phrase_match(text, 'red fox')") == [2]
    assert keys(sdk, name, "text_match(text, 'fox hen')") == [2]
    assert keys(sdk, name) == [1, 2]


def test_a_stop_word_leaves_a_gap_in_a_phrase(sdk, name):
    texts = ["king of France", "king France", "kings in France", "king of all France"]
    collection(sdk, name, texts, {"type": "english"})
    assert keys(sdk, name, "phrase_match(text, 'king of France')") == [1, 3]
    assert keys(sdk, name, "phrase_match(text, 'king France')") == [2]
    assert keys(sdk, name, "phrase_match(text, 'the kings')") == [1, 2, 3, 4]
    assert keys(sdk, name, "phrase_match(text, 'of the')") == []


def test_a_phrase_is_found_under_the_default_analyzer_of_sql(db, name):
    table(db, name, ["the Quick brown fox", "brown quick fox", "我今天去北京开会", "开会去北京"])
    assert matching(db, name, "phrase_match(body, 'quick brown')") == [1]
    assert matching(db, name, "phrase_match(body, '北京开会')") == [3]


def test_a_phrase_of_the_default_analyzer_counts_words(db, name):
    table(db, name, ["Hello,  world", "hello\r\nworld!", "hello wonderful world", "world hello"])
    assert matching(db, name, "phrase_match(body, 'hello world')") == [1, 2]
    assert matching(db, name, "phrase_match(body, 'hello world', 1)") == [1, 2, 3]


class Phrases:
    """Random texts of few words, in the engine and in tantivy, which a server asks."""

    def __init__(self, sdk, name):
        self.sdk, self.name, self.rng = sdk, name, random.Random(5)
        self.texts = {key: self.words(self.rng.randint(0, 12)) for key in range(1, 301)}
        collection(sdk, name, map(" ".join, self.texts.values()))
        builder = tantivy.SchemaBuilder()
        builder.add_integer_field("id", stored=True)
        builder.add_text_field("text")
        self.schema = builder.build()
        index = tantivy.Index(self.schema)
        writer = index.writer(num_threads=1)
        for key, words in self.texts.items():
            writer.add_document(tantivy.Document(id=key, text=" ".join(words)))
        writer.commit()
        index.reload()
        self.searcher = index.searcher()

    def words(self, length):
        return self.rng.choices(["ant", "bee", "cat", "dog", "eel"], k=length)

    def by_engine(self, phrase, slop):
        return set(keys(self.sdk, self.name, f"phrase_match(text, '{' '.join(phrase)}', {slop})"))

    def by_tantivy(self, phrase, slop):
        query = tantivy.Query.phrase_query(self.schema, "text", phrase, slop)
        hits = self.searcher.search(query, len(self.texts)).hits
        return {self.searcher.doc(address)["id"][0] for _, address in hits}

    def by_rule(self, phrase, slop):
        """The texts whose gaps between the words differ from the phrase's by `slop` in all."""

        def moves(text):
            starts = [
                [at - place for at, word in enumerate(text) if word == wanted]
                for place, wanted in enumerate(phrase)
            ]
            return (sum(abs(a - b) for a, b in pairwise(each)) for each in product(*starts))

        return {key for key, text in self.texts.items() if any(n <= slop for n in moves(text))}


@pytest.fixture(scope="module")
def phrases(sdk):
    yield Phrases(sdk, "engine_phrases")
    sdk.drop_collection("engine_phrases")


@pytest.mark.parametrize(("length", "slop"), [(2, 0), (3, 0), (4, 0), (2, 1), (2, 2), (2, 5)])
def test_phrase_match_agrees_with_tantivy(phrases, length, slop):
    matches = 0
    for phrase in (phrases.words(length) for _ in range(15)):
        expected = phrases.by_tantivy(phrase, slop)
        assert phrases.by_engine(phrase, slop) == expected, phrase
        matches += len(expected)
    assert matches > 10


@pytest.mark.parametrize(("length", "slop"), [(3, 1), (3, 3), (4, 2)])
def test_a_long_phrase_with_slop_agrees_where_tantivy_keeps_its_rule(phrases, length, slop):
    """Past two words, tantivy tries only some of the positions, and so misjudges some texts."""
    for phrase in (phrases.words(length) for _ in range(10)):
        theirs, ruled = phrases.by_tantivy(phrase, slop), phrases.by_rule(phrase, slop)
        assert theirs & ruled <= phrases.by_engine(phrase, slop) <= theirs | ruled, phrase
