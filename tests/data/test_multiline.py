import csv
import json
from collections import Counter
from email.message import EmailMessage
from itertools import combinations
from random import Random
from types import SimpleNamespace

import docx
import pytest

from commands.cli.lightning_cli import XPropsCLI
from commands.runs.leakage import exclude_training_records, save_training_hashes
from datamodules.caching import corpus_cache
from datamodules.chunking import split_into_chunks, split_text
from datamodules.corpus import SPLITS
from datamodules.readers.texts import read_texts
from datamodules.style import StyleDataModule
from tests.data.style_files import get_suggested_options, read_authors_and_texts, read_content, write_files
from tests.helpers.tiny_models import write_table
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.xprompt.excerpts import truncate_few_shot_texts, truncate_text

LETTER = "Hi Ida,\n\nYour tent is on its way.\n\nNext:\n- We pack it.\n- You pitch it.\n\nHappy trails,\nThe Tent Crew"
WORDS = ("river", "stone", "bread", "lamp", "window", "harbor", "cloud", "garden", "letter", "winter", "road", "bell")


def make_document(seed, paragraph_count=6):
    """Return `paragraph_count` paragraphs of about 130 characters, whose sentences are unique to `seed`."""
    rng = Random(seed)
    sentences = [f"The {' '.join(rng.choices(WORDS, k=9))}." for _ in range(2 * paragraph_count)]
    return "\n\n".join(" ".join(sentences[index : index + 2]) for index in range(0, len(sentences), 2))


def make_datamodule(texts, **options):
    records = [{"author": "ida", "text": text} for text in texts]
    return StyleDataModule(records, **{"multiline": True, "max_characters": 300} | options)


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def find_splits_containing(datamodule, document):
    return {split for split in SPLITS for record in datamodule.splits[split] if record.text in document}


# Readers


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r", " \n"])
def test_table_cell_preserves_paragraphs(tmp_path, line_break):
    cell = f"\n{LETTER}\n\n\nhttps://example.org/a\n".replace("\n", line_break)
    path = write_csv(tmp_path / "a.csv", [["author", "text"], ["ida", cell]])
    assert read_authors_and_texts(path, multiline=True) == ([("ida", LETTER)], {})


def test_speaker_table_preserves_paragraphs_without_stage_directions(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["speaker", "text"], ["Ida", "Friends. (Waves.)\n\n(Pause.)\n\nGo home."]])
    assert read_authors_and_texts(path, multiline=True)[0] == [("Ida", "Friends.\n\nGo home.")]


@pytest.mark.parametrize("suffix", ["txt", "md"])
def test_each_file_of_an_author_is_one_text(tmp_path, suffix):
    short_letter = "Thanks!\nThe Tent Crew"
    letter = LETTER.replace("Next:\n", "Next:\n\n")
    write_files(tmp_path, {f"crew/1.{suffix}": letter, f"crew/2.{suffix}": short_letter, f"crew/3.{suffix}": ""})
    expected = [("crew", letter), ("crew", short_letter)], {"empty": 1}
    assert read_authors_and_texts(tmp_path, multiline=True) == expected


def test_post_files_parse_to_one_text_per_line(tmp_path):
    posts = [f"Post number {index}!" for index in range(60)]
    contents = {"ida/2023.txt": "\n".join(posts[:30]), "ida/2024.txt": "\n".join(posts[30:]), "raj.txt": "One\nTwo"}
    texts, _ = read_authors_and_texts(write_files(tmp_path, contents), multiline=True)
    assert [text for _, text in texts] == [*posts, "One", "Two"]


def test_transcript_parses_to_one_text_per_turn(tmp_path):
    texts, _ = read_content(tmp_path, "a.txt", "Ida: Why? Tell me.\nRaj: Because.\n" * 3, multiline=True)
    assert texts == [("Ida", "Why? Tell me."), ("Raj", "Because.")] * 3


def test_hard_wraps_are_removed_and_explicit_line_breaks_are_preserved(tmp_path):
    wrapped_paragraph = "We pitched the tent beside the lake, where the wind was low and the\nground was dry. It held."
    list_items = "- First we pack the tent into the large green box by the door\n- Then we ship it"
    content = f"{wrapped_paragraph}\n\n{list_items}\n\nYours,\nIda"
    texts, _ = read_content(tmp_path, "ida.txt", content, multiline=True, format="prose")
    assert texts == [("ida", content.replace("the\nground", "the ground"))]


def test_docx_is_one_text(tmp_path):
    document = docx.Document()
    document.add_heading("Camping")
    document.add_paragraph("It rained. We stayed.")
    document.add_paragraph("Yours,\nIda")
    document.save(tmp_path / "ida.docx")
    expected = [("ida", "It rained. We stayed.\n\nYours,\nIda")], {"heading": 1}
    assert read_authors_and_texts(tmp_path / "ida.docx", multiline=True) == expected


def test_directory_of_short_files_requires_file_author(tmp_path):
    directory = write_files(tmp_path / "crew", {f"{index:03}.txt": f"{LETTER} {index}" for index in range(6)})
    options, _ = get_suggested_options(StyleDataModule(directory, multiline=True).read)
    assert StyleDataModule(directory, multiline=True, **options).build_preview()["groups"] == {"crew": 6}


# Prompts

PROMPT_TEXT = "Hello,\n\nWhere is my tent?"


@pytest.mark.parametrize(
    ("subject", "subtype", "body", "prompt"),
    [
        ("Re: Tent", "plain", "Soon.\n\nRaj wrote:\n> Hello,\n>\n> Where is my tent?\n>\n>> Older.\n", PROMPT_TEXT),
        (
            "RE: Tent",
            "plain",
            f"Soon.\n\nFrom: Raj\nSent: Monday\nTo: Ida\nSubject: Tent\n\n{PROMPT_TEXT}\n",
            PROMPT_TEXT,
        ),
        ("Re: Tent", "html", "<p>Soon.</p><blockquote><p>Hello,</p><p>Where is my tent?</p></blockquote>", PROMPT_TEXT),
        ("Fwd: Tent", "plain", "Soon.\n\n> Where is my tent?\n", None),
        ("Re: Tent", "plain", "Soon.\n", None),
    ],
)
def test_email_reply_has_quoted_message_as_prompt(tmp_path, subject, subtype, body, prompt):
    message = EmailMessage()
    message["From"] = "Ida <ida@example.org>"
    message["Subject"] = subject
    message.set_content(body, subtype=subtype)
    path = str(write_files(tmp_path, {"a.eml": message.as_bytes()}) / "a.eml")
    assert read_texts(path, multiline=True)[0] == [Text("Ida", "Soon.", prompt=prompt)]
    assert read_texts(path)[0] == [Text("Ida", "Soon.")]


@pytest.mark.parametrize("file_name", ["ida.jsonl", "ida.json"])
def test_each_assistant_turn_is_a_text(tmp_path, file_name):
    turns = [("system", "Be kind."), ("user", "Why?"), ("assistant", LETTER), ("user", "How?"), ("assistant", "So.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    records = [{"messages": messages}, {"messages": messages[:2]}]
    content = "\n".join(map(json.dumps, records)) if file_name.endswith("jsonl") else records
    assert read_texts(str(write_files(tmp_path, {file_name: content}) / file_name), multiline=True) == (
        [Text("ida", LETTER, prompt="Why?"), Text("ida", "So.", prompt="How?")],
        {"no assistant turn": 1},
    )


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["prompt", "completion"], {}),
        (["Question", "Answer"], {}),
        (["prompt", "text"], {}),
        (["customer", "text"], {"prompt_column": "customer"}),
    ],
)
def test_prompt_column_is_read(tmp_path, columns, options):
    path = write_csv(tmp_path / "ida.csv", [columns, [PROMPT_TEXT, LETTER], ["", "Hello."]])
    expected = [Text("ida", LETTER, prompt=PROMPT_TEXT), Text("ida", "Hello.")]
    assert read_texts(path, multiline=True, **options)[0] == expected


def test_unused_message_column_logs_prompt_column_hint(tmp_path, caplog):
    path = write_csv(tmp_path / "ida.csv", [["text", "message"], [LETTER, PROMPT_TEXT]])
    assert read_texts(path, multiline=True)[0] == [Text("ida", LETTER)]
    assert "--data.prompt_column=message" in caplog.text


def test_table_with_text_and_reply_columns_is_ambiguous(tmp_path):
    path = write_csv(tmp_path / "ida.csv", [["text", "response"], [PROMPT_TEXT, LETTER]])
    with pytest.raises(XPropsError, match=r"--data\.text_column=response --data\.prompt_column=text"):
        read_texts(path, multiline=True)
    texts, _ = read_texts(path, multiline=True, text_column="response", prompt_column="text")
    assert texts == [Text("ida", LETTER, prompt=PROMPT_TEXT)]


@pytest.mark.parametrize(("column", "message"), [("mesage", "prompt_column=message"), ("text", "also the text column")])
def test_invalid_prompt_column_raises(tmp_path, column, message):
    with pytest.raises(XPropsError, match=message):
        read_texts(write_csv(tmp_path / "ida.csv", [["text", "message"], [LETTER, PROMPT_TEXT]]), prompt_column=column)


@pytest.mark.parametrize(("options", "expected"), [({}, "why why"), ({"keep_prompts": False}, None)])
def test_prompt_is_truncated_or_removed(options, expected):
    records = [Text("ida", f"So {index}.", prompt="why " * 9) for index in range(3)]
    datamodule = StyleDataModule(records, multiline=True, max_characters=9, **options)
    assert [record.prompt for record in datamodule.splits["train"]] == [expected]


# Chunks


@pytest.mark.parametrize(
    ("text", "max_characters", "expected"),
    [
        ("One. Two.\n\nThree. Four.\n\nFive.", 20, ["One. Two.", "Three. Four.\n\nFive."]),
        ("Mr. Moss left early. Dr. Roy stayed.", 25, ["Mr. Moss left early.", "Dr. Roy stayed."]),
        ("今天下雨。明天晴天。", 6, ["今天下雨。", "明天晴天。"]),
        ("aaa bbb ccc", 7, ["aaa bbb", "ccc"]),
        ("abcdefgh", 3, ["abc", "def", "gh"]),
        ("First one.\n\nSecond one.\n\nIda", 24, ["First one.", "Second one.\n\nIda"]),
    ],
)
def test_text_is_split_at_coarsest_boundary(text, max_characters, expected):
    assert split_text(text, max_characters) == expected


@pytest.mark.parametrize("max_characters", [1, 5, 40, 100, 300])
def test_chunks_respect_max_characters_and_drop_only_whitespace(max_characters):
    text = f'{make_document(0)}\n"Why?"she asked. . . {LETTER}'
    chunks = split_text(text, max_characters)
    assert max(map(len, chunks)) <= max_characters
    assert "".join("".join(chunks).split()) == "".join(text.split())


def test_only_first_chunk_has_prompt_and_only_last_is_terminated():
    chunks = split_into_chunks(Text("ida", "One.\n\nTwo.\n\nSix.", prompt="Count."), 5)
    assert [(chunk.prompt, chunk.is_continued) for chunk in chunks] == [("Count.", True), (None, True), (None, False)]


@pytest.mark.parametrize("split_seed", range(4))
def test_document_and_its_near_duplicate_share_split(split_seed):
    documents = [make_document(seed) for seed in range(10)]
    revisions = [f"{make_document(100 + index, 1)}\n\n{document}" for index, document in enumerate(documents)]
    datamodule = make_datamodule(documents + revisions, split_seed=split_seed, test_share=0.2, validation_share=0.2)
    split_sets = [find_splits_containing(datamodule, revision) for revision in revisions]
    assert Counter(map(frozenset, split_sets)) == {
        frozenset([split]): document_count for split, document_count in zip(SPLITS, (6, 2, 2), strict=True)
    }
    assert datamodule.build_preview()["examples"] == 20
    assert make_datamodule(revisions + documents, split_seed=0).hashes == make_datamodule(documents + revisions).hashes


def test_chunk_shared_by_all_documents_is_not_held_out():
    disclaimer = make_document(99, 2).replace("\n\n", " ")
    datamodule = make_datamodule([f"{make_document(seed)}\n\n{disclaimer}" for seed in range(6)])
    assert find_splits_containing(datamodule, disclaimer) == {"train"}
    assert datamodule.build_preview()["examples"] == 6


def test_single_book_is_divided_into_three_disjoint_splits(tmp_path):
    book = make_document(0, 80).replace(".\n\nThe river", ". The river").replace(".\n\nThe stone", ". The stone")
    directory = write_files(tmp_path, {"ida.txt": book.replace(".\n\nThe b", ". The b")})
    datamodule = StyleDataModule(directory, multiline=True)
    datamodule.validate_corpus()
    text_sets = [{record.text for record in datamodule.splits[split]} for split in SPLITS]
    assert all(first_set.isdisjoint(second_set) for first_set, second_set in combinations(text_sets, 2))
    assert sum(len(text.split()) for texts in text_sets for text in texts) == len(book.split())
    assert datamodule.build_preview()["groups"] == {"ida": 1}


@pytest.mark.parametrize(("max_train", "expected_dropped_counts"), [(None, {}), (20, {}), (10, {"over max_train": 8})])
def test_preview_counts_documents(max_train, expected_dropped_counts):
    documents = [make_document(seed) for seed in range(20)]
    preview = make_datamodule([*documents, documents[0].upper(), ""], max_train=max_train).build_preview()
    assert preview["dropped"] == {"duplicate": 1, "empty": 1} | expected_dropped_counts
    assert preview["examples"] + sum(preview["dropped"].values()) == 22


def test_cache_restores_every_field(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(corpus_cache, "get_code_hash", lambda: "code")
    rows = [[f"Question {seed}?", make_document(seed)] for seed in range(5)]
    path = write_csv(tmp_path / "ida.csv", [["prompt", "text"], *rows])
    expected = StyleDataModule(path, multiline=True).splits
    monkeypatch.setattr(StyleDataModule, "read", None)
    assert StyleDataModule(path, multiline=True).splits == expected


# Context length limits


def test_texts_are_chunked_and_prompts_truncated_to_context_length(make_backbone, monkeypatch):
    backbone = make_backbone("llama")
    monkeypatch.setattr(backbone, "max_position_embeddings", 128)
    records = [Text("ida", make_document(seed), prompt=make_document(seed + 9)) for seed in range(3)]
    datamodule = StyleDataModule(records, multiline=True, max_characters=2000)
    (document,) = datamodule.splits["test"]
    datamodule.set_model(SimpleNamespace(backbone=backbone))
    chunks = datamodule.splits["test"]
    for chunk in chunks:
        assert sum(map(len, backbone.tokenizer.encode([chunk.text, chunk.prompt or ""]))) <= 64
    assert " ".join(chunk.text for chunk in chunks).split() == document.text.split()
    assert [chunk.is_continued for chunk in chunks] == [True] * (len(chunks) - 1) + [False]
    assert document.prompt.startswith(chunks[0].prompt)
    assert datamodule.hashes == StyleDataModule(records, multiline=True, max_characters=2000).hashes


def test_few_shot_texts_are_truncated_to_context_length(make_backbone, monkeypatch):
    backbone = make_backbone("llama")
    monkeypatch.setattr(backbone, "max_position_embeddings", 256)
    documents = [make_document(seed) for seed in range(4)]
    excerpts = [text.text for text in truncate_few_shot_texts([Text("ida", text) for text in documents], 4, backbone)]
    assert all(excerpt and document.startswith(excerpt) for document, excerpt in zip(documents, excerpts, strict=True))
    assert sum(map(len, backbone.tokenizer.encode(excerpts))) <= 96


def test_keyword_is_extracted_from_text_prefix(make_backbone, monkeypatch, tmp_path):
    monkeypatch.setattr("datamodules.keyword_stage.select_keywords", lambda _, texts, __: list(texts))
    documents = [make_document(seed) for seed in range(3)]
    datamodule = make_datamodule(documents, max_characters=2000, keyword_file=str(tmp_path / "keywords.jsonl"))
    excerpts, _ = datamodule.prepare_keywords(make_backbone("llama"))
    for excerpt, split in zip(excerpts, SPLITS, strict=True):
        assert 260 < len(excerpt) <= 280
        assert " ".join(datamodule.splits[split][0].text.split()).startswith(excerpt)


@pytest.mark.parametrize(
    ("text", "expected"), [("ab cd", "ab cd"), ("ab cd ef", "ab cd"), ("ab cde", "ab"), ("abcdef", "abcde")]
)
def test_truncation_ends_at_whitespace(text, expected):
    assert truncate_text(text, 5) == expected


# Leakage prevention when the test options differ from the training options


def get_test_records_after_exclusion(run_directory, training_datamodule, datamodule):
    run_config = {"data.init_args.multiline": training_datamodule.multiline}
    metadata = {"hashes": training_datamodule.hashes, "settings": run_config}
    mock_run = SimpleNamespace(path=run_directory, read_metadata=lambda: metadata)
    save_training_hashes(mock_run, training_datamodule)
    exclude_training_records(mock_run, datamodule)
    return datamodule.splits["test"]


@pytest.mark.parametrize(
    ("training_options", "test_options"),
    [
        ({}, {"max_characters": 450}),
        ({}, {"max_characters": 2000}),
        ({"max_characters": 2000}, {}),
        ({"max_train": 8}, {}),
        ({}, {"multiline": False, "format": "prose"}),
        ({"multiline": False, "format": "prose"}, {"max_characters": 2000}),
    ],
)
def test_test_split_excludes_every_chunk_of_training_documents(tmp_path, training_options, test_options):
    documents = [make_document(seed) for seed in range(20)]
    training_datamodule = make_datamodule(documents[:10], **training_options)
    training_documents = [
        document
        for document in documents
        if any(record.text in document for record in training_datamodule.splits["train"])
    ]
    datamodule = make_datamodule(documents, test_share=0.7, **test_options)
    expected = [record for record in datamodule.splits["test"] if record.text not in "\0".join(training_documents)]
    assert len(expected) < len(datamodule.splits["test"])
    assert get_test_records_after_exclusion(tmp_path, training_datamodule, datamodule) == expected


def test_held_out_chunks_of_single_book_remain_in_test_split(tmp_path):
    book = make_document(0, 80)
    training_datamodule = make_datamodule([book])
    remaining_records = get_test_records_after_exclusion(
        tmp_path, training_datamodule, make_datamodule([book], test_share=0.5)
    )
    assert remaining_records
    assert set(remaining_records).isdisjoint(training_datamodule.splits["train"])


def test_custom_config_preserves_urls_in_emails_and_removes_them_from_tweets(tmp_path):
    email = "Track it at https://example.com/a1 and write back."
    rows = [("Ann", email), ("Ann", "New post https://t.co/Ab3 https://example.com"), ("Ann", "Thanks again.")]
    path = write_table(tmp_path / "texts.csv", ["author", "text"], rows)
    datamodule = XPropsCLI("preview", ["--config=configs/xprompt_custom.yaml", f"--data.path={path}"]).datamodule
    texts = {text.text for texts in datamodule.splits.values() for text in texts}
    assert texts == {email, "New post", "Thanks again."}
