import json
from email.message import EmailMessage

import docx
import pytest

from datamodules.readers import files
from datamodules.style import StyleDataModule, deduplicate_texts
from tests.data.style_files import get_suggested_options, read_authors_and_texts, read_content, write_files
from xprops.errors import XPropsError
from xprops.records import Text

MARKDOWN_BODY = """
# Camping

We pitched the **tent** beside [the lake](https://example.org/lake), where the
wind was low. It held.

![A tent](tent.png)

- Pegs
- A `mallet`

> Someone else said this.

```sh
echo: hello
```

| a | b |
|---|---|
| 1 | 2 |
"""


@pytest.mark.parametrize(
    ("front_matter", "author"),
    [
        ("", "ida"),
        ("---\ntitle: Camping\ntags: [a, b]\n---\n", "ida"),
        ("---\ntitle: Camping\nauthor: 007\n---\n", "007"),
        ("---\nauthors:\n  - name: Raj\n---\n", "Raj"),
        ('+++\nauthor = "Raj"\n+++\n', "Raj"),
    ],
)
def test_markdown_parses_to_sentences_without_markup(tmp_path, front_matter, author):
    texts, dropped_counts = read_content(tmp_path, "ida.md", front_matter + MARKDOWN_BODY)
    expected = ["We pitched the tent beside the lake, where the wind was low.", "It held.", "Pegs", "A mallet"]
    assert texts == [(author, text) for text in expected]
    assert dropped_counts == {"heading": 1, "markup": 1, "quotation": 1, "code": 1, "table": 1}


def test_markdown_without_markup_is_read_as_plain_text(tmp_path):
    assert read_content(tmp_path, "ida.md", "One. Two.\nThree.")[0] == [("ida", "One. Two."), ("ida", "Three.")]


def test_markdown_interview_parses_to_turns(tmp_path):
    content = "# Talk\n\n" + "**Ida:** Why? Tell me.\n\n**Raj:** Because.\n\n" * 2
    assert read_content(tmp_path, "a.md", content) == (
        [("Ida", "Why? Tell me."), ("Raj", "Because.")] * 2,
        {"heading": 1},
    )


@pytest.mark.parametrize(
    ("file_name", "heading_template"),
    [
        ("talk.md", "## {}\n\n"),
        ("talk.md", "## {}\n"),
        ("talk.md", "### **{}:**\n"),
        ("talk.md", "## {} (10:30)\n"),
        ("talk.md", "## {} - 10:30 PM\n"),
        ("talk.md", "{}\n---\n"),
        ("talk.md", "**{}**\n\n"),
        ("talk.txt", "## {}\n\n"),
    ],
)
def test_speaker_headings_require_option(tmp_path, file_name, heading_template):
    turns = "".join(f"{heading_template.format(speaker)}One came.\n\nTwo left.\n\n" for speaker in ["Ann", "Bob"] * 2)
    path = write_files(tmp_path, {file_name: f"# Talk\n\nRecorded in May.\n\n{turns}"}) / file_name
    blocks_options, prose_options = get_suggested_options(read_authors_and_texts, path)
    expected = [("Ann", "One came. Two left."), ("Bob", "One came. Two left.")] * 2
    assert read_authors_and_texts(path, **blocks_options) == (expected, {"heading": 5, "no speaker": 1})
    assert {author for author, _ in read_authors_and_texts(path, **prose_options)[0]} == {"talk"}


def test_docx_speaker_headings_require_option(tmp_path):
    document = docx.Document()
    expected = [("Ann", "Why?"), ("Bob", "Because.")] * 2
    for speaker, speech in expected:
        document.add_heading(speaker, level=2)
        document.add_paragraph(speech)
    document.save(tmp_path / "talk.docx")
    blocks_options, _ = get_suggested_options(read_authors_and_texts, tmp_path)
    assert read_authors_and_texts(tmp_path, **blocks_options)[0] == expected


@pytest.mark.parametrize("headings", [["Monday", "Tuesday", "Friday", "Sunday"], ["Ingredients", "Method"] * 2])
def test_section_headings_are_not_speakers(tmp_path, headings):
    content = "".join(f"## {heading}\n\nRest.\n\n" for heading in headings)
    assert read_content(tmp_path, "ida.md", content) == ([("ida", "Rest.")] * 4, {"heading": 4})


def test_dated_posts_require_file_author(tmp_path):
    directory = write_files(tmp_path / "ida", {"2025-05-21-first-trip.md": "---\ntitle: Trip\n---\nWe left.\n"})
    assert read_authors_and_texts(directory, **get_suggested_options(read_authors_and_texts, directory)[0])[0] == [
        ("ida", "We left.")
    ]


def build_email(body, sender="Zoë Moss <zoe@example.org>", **content_options):
    message = EmailMessage()
    message["From"], message["Subject"] = sender, "Re: Trip"
    message.set_content(body, **content_options)
    return message


@pytest.mark.parametrize(
    "trailer",
    [
        "",
        "\n-- \nZoë Moss\nCamp Ltd",
        "\nOn Wed, 21 May 2025 at 20:04, Raj <raj@example.org> wrote:\n> Coming?\n>\n> Raj",
        "On Wed, 21 May 2025 at 20:04, Raj Longname <\nraj@example.org> wrote:\n\n> Coming?",
        "\nAm 21.05.25 um 20:04 schrieb Raj:\n> Coming?",
        "\nOn 21 May 2025, Raj wrote:\nComing?",
        "\n-----Original Message-----\nFrom: Raj\n\nComing?",
        "\n________________________________\nFrom: Raj\nSent: Wednesday\nTo: Zoë\n\nComing?",
        "\n---------- Forwarded message ---------\nFrom: Raj\n\nComing?",
    ],
)
def test_email_drops_signature_and_quoted_messages(tmp_path, trailer):
    message = build_email(f"The café opens at 9:30. See you.\n{trailer}", charset="latin-1", cte="quoted-printable")
    expected = [("Zoë Moss", "The café opens at 9:30."), ("Zoë Moss", "See you.")]
    assert read_content(tmp_path, "1.eml", message.as_bytes())[0] == expected


def test_html_email_drops_markup_and_quotes(tmp_path):
    body = (
        "<html><head><style>p {}</style></head><body><!-- note --><div>Tea &amp; <b>cake</b>\nat noon.</div><p>Bye</p>"
        '<div class="gmail_quote">On Wednesday Raj asked<blockquote>Coming?</blockquote></div></body></html>'
    )
    message = build_email(body, subtype="html", cte="base64")
    message.add_attachment("Not the body.", filename="notes.txt")
    expected = [("Zoë Moss", "Tea & cake at noon."), ("Zoë Moss", "Bye")]
    assert read_content(tmp_path, "1.eml", message.as_bytes()) == (expected, {"quotation": 1})


@pytest.mark.parametrize("file_name", ["sent.mbox", "Sent"])
def test_mbox_maps_each_email_address_to_one_author(tmp_path, file_name):
    emails = [
        ("Ida <a@example.org>", ">From here on."),
        ("raj@example.org", "Two."),
        ("I. M. <A@example.org>", "Three."),
    ]
    separator = b"From MAILER-DAEMON Wed May 21 20:04:00 2025\n"
    content = b"\n".join(separator + build_email(body, sender).as_bytes() for sender, body in emails)
    expected = [("Ida", "From here on."), ("raj", "Two."), ("Ida", "Three.")]
    for newline in (b"\n", b"\r\n"):
        assert read_content(tmp_path, file_name, content.replace(b"\n", newline))[0] == expected


def test_undecodable_email_names_encoding_option(tmp_path):
    content = "From: ida@example.org\n\nCafé.".encode("cp1252")
    with pytest.raises(XPropsError, match=r"--data\.encoding"):
        read_content(tmp_path, "1.eml", content)
    assert read_content(tmp_path, "1.eml", content, encoding="cp1252")[0] == [("ida", "Café.")]


def test_docx_parses_to_sentences_with_tracked_insertions(tmp_path):
    document = docx.Document()
    document.add_heading("Camping")
    paragraph = document.add_paragraph("We left. It ")
    run_element = paragraph.add_run("rained.").element
    insertion = docx.oxml.OxmlElement("w:ins")
    run_element.addprevious(insertion)
    insertion.append(run_element)
    document.add_table(1, 1).cell(0, 0).text = "Pegs"
    document.save(tmp_path / "ida.docx")
    assert read_authors_and_texts(tmp_path) == (
        [("ida", "We left."), ("ida", "It rained.")],
        {"heading": 1, "table": 1},
    )


@pytest.mark.parametrize(
    ("file_name", "content", "format_name"),
    [
        ("a.pdf", b"%PDF-1.7", "PDF"),
        ("a.txt", b"%PDF-1.7", "PDF"),
        ("a.txt", b"{\\rtf1 Hello.}", "RTF"),
        ("a.doc", b"\xd0\xcf\x11\xe0", "Office"),
        ("a.docx", b"Hello.", "Word"),
        ("a.html", b"<p>Hello.</p>", "HTML"),
        ("a.zip", b"PK\x03\x04", "zip"),
        ("a.txt", b'{"text": "Hello."}', "JSON"),
        ("a.srt", b"Hello.", "SRT"),
    ],
)
def test_unsupported_files_are_rejected_by_format_name(tmp_path, file_name, content, format_name):
    write_files(tmp_path, {file_name: content})
    for path in (tmp_path, tmp_path / file_name):
        with pytest.raises(XPropsError, match=rf"{file_name} .*{format_name}"):
            read_authors_and_texts(path)


def test_directory_of_mostly_unsupported_documents_is_rejected(tmp_path):
    write_files(tmp_path, {"a.pdf": "", "b.rtf": "", "ida.txt": "Hello."})
    (options,) = get_suggested_options(read_authors_and_texts, tmp_path)
    assert read_authors_and_texts(options["path"])[0] == [("ida", "Hello.")]


def test_x_archive_restores_long_posts(tmp_path, caplog):
    common_prefix = "Salt & pepper go in first, and then "
    tweets = [
        {"full_text": f"{prefix}Salt &amp; pepper go in first, and… https://t.co/a", "created_at": created_at}
        for prefix, created_at in (("", "Wed May 21 09:00:00 +0000 2025"), ("@raj ", "Wed May 21 08:00:00 +0000 2025"))
    ]
    notes = [
        {"createdAt": f"2025-05-21T{hour}:00:01.000Z", "core": {"text": common_prefix + suffix}}
        for hour, suffix in (("08", "oil."), ("09", "rice."))
    ]
    items_by_file_name = {
        "tweets.js": [{"tweet": tweet} for tweet in [*tweets, {"full_text": "Salt…"}]],
        "note-tweet.js": [{"noteTweet": note} for note in notes],
        "account.js": [{"account": {"username": "ida"}}],
    }
    write_files(
        tmp_path,
        {file_name: f"window.YTD.a.part0 = {json.dumps(items)}" for file_name, items in items_by_file_name.items()},
    )
    assert read_authors_and_texts(tmp_path)[0] == [
        ("ida", common_prefix + "rice."),
        ("ida", f"@raj {common_prefix}oil."),
        ("ida", "Salt…"),
    ]
    assert not caplog.text


@pytest.mark.parametrize(
    ("column", "author_names"), [("Wer hat", ["Ida", "Raj"]), ("user_id", ["17", "18"]), ("label", ["Ida", "Raj"])]
)
def test_unknown_author_column_requires_option(tmp_path, column, author_names):
    content = f"id,{column},text\n" + "".join(
        f"{index},{author_name},Hello.\n" for index, author_name in enumerate(author_names * 2)
    )
    path = write_files(tmp_path, {"posts.csv": content}) / "posts.csv"
    column_options, file_options = get_suggested_options(read_authors_and_texts, path)
    assert [author for author, _ in read_authors_and_texts(path, **column_options)[0]] == author_names * 2
    assert {author for author, _ in read_authors_and_texts(path, **file_options)[0]} == {"posts"}


def test_metadata_columns_are_not_authors(tmp_path):
    content = "text,lang,when,likes\n" + "One.,en,2025-05-21,1\nTwo.,de,2025-05-22,2\n" * 2
    assert {author for author, _ in read_content(tmp_path, "ida.csv", content)[0]} == {"ida"}


def test_mostly_empty_column_requires_option(tmp_path):
    path = write_files(tmp_path, {"a.csv": "author,text,body\nIda,One.,a\n" + "Ida,,b\n" * 3}) / "a.csv"
    (options,) = get_suggested_options(read_authors_and_texts, path)
    assert read_authors_and_texts(path, **options) == ([("Ida", "One.")], {"empty": 3})


def test_csv_in_text_file_is_read_as_table(tmp_path):
    assert read_content(tmp_path, "a.txt", "author,text\nIda,One.\nRaj,Two.")[0] == [("Ida", "One."), ("Raj", "Two.")]


def test_column_option_without_table_is_rejected(tmp_path):
    with pytest.raises(XPropsError, match="author_column=who applies to tables"):
        read_content(tmp_path, "ida.txt", "Hello.", author_column="who")


def test_shared_file_name_prefix_requires_option(tmp_path):
    write_files(tmp_path, {"jean-luc.txt": "One.", "jean-paul.txt": "Two."})
    name_options, prefix_options = get_suggested_options(read_authors_and_texts, tmp_path)
    assert read_authors_and_texts(tmp_path, **name_options)[0] == [("jean-luc", "One."), ("jean-paul", "Two.")]
    assert read_authors_and_texts(tmp_path, **prefix_options)[0] == [("jean", "One."), ("jean", "Two.")]


def test_numbered_file_names_share_author(tmp_path):
    write_files(tmp_path, {"1965-Oak-1.txt": "One.", "1966-Oak.txt": "Two."})
    assert read_authors_and_texts(tmp_path)[0] == [("Oak", "One."), ("Oak", "Two.")]


def test_short_posts_mixed_with_long_post_require_option(tmp_path):
    lines = [*(f"short post {index}" for index in range(20)), "It went on and on. " * 20]
    path = write_files(tmp_path, {"ida.txt": "\n".join(lines)}) / "ida.txt"
    assert len(read_authors_and_texts(path, **get_suggested_options(read_authors_and_texts, path)[0])[0]) == len(lines)


def test_mostly_long_texts_require_option(tmp_path):
    posts = [" ".join(f"Post {post_index} has sentence {index}." for index in range(30)) for post_index in range(4)]
    path = str(write_files(tmp_path, {"ida.csv": "\n".join(["text", *posts])}) / "ida.csv")
    max_characters_options, prose_options = get_suggested_options(StyleDataModule(path).validate_corpus)
    assert StyleDataModule(path, **max_characters_options).build_preview()["examples"] == 4
    assert StyleDataModule(path, **prose_options).build_preview()["examples"] == 120


@pytest.mark.parametrize(
    "variants",
    [
        ["下雨了。", "下雨了！", "「下雨了」", "下雨了～"],
        ["¿Qué tal?", "«qué — tal»"],
        ["ठीक है।", "ठीक है"],
        ["نعم؟", "نعم،"],
    ],
)
def test_deduplication_ignores_punctuation_of_any_script(variants):
    assert deduplicate_texts([Text("ida", text) for text in variants]) == [Text("ida", variants[0])]


def test_deduplication_distinguishes_emoji_and_vowel_signs():
    texts = [Text("ida", text) for text in ("ok 😀", "ok 😢", "की", "का", "。", "！")]
    assert deduplicate_texts(texts) == texts


def test_docx_enforces_expansion_limit(tmp_path, monkeypatch):
    docx.Document().save(tmp_path / "a.docx")
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(files, "MAX_EXPANSION", 2)
    with pytest.raises(XPropsError, match="limit"):
        read_authors_and_texts(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "template"),
    [
        ("a.md", "# Title\n\nTEXT"),
        ("a.eml", "From: ida@example.org\n\nTEXT"),
        ("a.xml", "<SPEECH><LINE>TEXT</LINE></SPEECH>"),
        ("a.json", '{"messages": [{"sender_name": "Ida", "content": "TEXT"}]}'),
    ],
)
def test_record_length_limit_applies_to_every_format(tmp_path, monkeypatch, file_name, template):
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 100)
    with pytest.raises(XPropsError, match="over 100 characters"):
        read_content(tmp_path, file_name, template.replace("TEXT", "a" * 101))
