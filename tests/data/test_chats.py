import json

import pytest

from tests.data.style_files import get_suggested_options, read_authors_and_texts, read_content, write_files
from xprops.errors import XPropsError

MESSAGES = [("Ida Moss", "Tea at 10:30?"), ("Raj", "Yes (maybe): bring cake"), ("Ida Moss", "Fine."), ("Raj", "ok")]


@pytest.mark.parametrize(
    "layout",
    [
        "5/21/25, 8:04\u202fPM - {}: {}",
        "21/05/2025, 20:04 - {}: {}",
        "21.05.25, 20:04 - {}: {}",
        "21-05-2025 20:04 - {}: {}",
        "21/5/25, 8:04 p.\u00a0m. - {}: {}",
        "21/05/2025 à 20:04 - {}: {}",
        "21/05/25, 8:04 da tarde - {}: {}",
        "2025-05-21, 20 h 04 - {}: {}",
        "21.5.2025 klo 20.04 - {}: {}",
        "21/05/25 20.04 - {}: {}",
        "21.05.25 г., 20:04 ч. - {}: {}",
        "2025. 5. 21. 오후 8:04 - {}: {}",
        "2025. 05. 21. 20:04 - {}: {}",
        "2025/5/21 晚上8:04 - {}: {}",
        "2025年5月21日 20:04 - {}: {}",
        "٢١\u200f/٥\u200f/٢٠٢٥، ٨:٠٤ م - {}: {}",
        "20:04, 21/05/2025 - {}: {}",
        "May 21, 2025, 8:04 PM - {}: {}",
        "[21/05/2025, 20:04:09] {}: {}",
        "[5/21/25, 8:04:09\u202fPM] ~\u202f{}: {}",
        "[21.05.25 20.04.09] \u202a{}\u202c: {}",
        "[2025/5/21 下午8:04:09] {}: {}",
        "[8:04 pm, 21/05/2025] {}: {}",
        "2025-05-21 20:04:09 {}: {}",
        "2025-05-21T20:04:09Z {}: {}",
        "2025-05-21 20:04:09\t{}\t{}",
        "(20:04:09) {}: {}",
        "20:04 {}: {}",
        "Wed, 21 May 2025 20:04:09 {}: {}",
        "Wednesday, May 21, 2025 8:04 PM - {}: {}",
        "May 21 20:04:09 <{}> {}",
        "2025년 5월 21일 오후 8:04, {} : {}",
        "[{}] [오후 8:04] {}",
        "1747857849 {}: {}",
        "2025-05-21 20:04 | {} | {}",
        "[21/05/2025,\u00a020:04:09]\u00a0{}:\u00a0{}",
        "{}, 20:04: {}",
        "{} 8:04 PM\n{}\n",
        "2025-05-21 20:04:09 {}\n{}\n",
        "20:04:09 From {} to Everyone:\n\t{}",
        "[5/21/2025 8:04 PM] {}\n{}\n\n",
        "[21-May-25 08:04 PM] {}\n{}\n",
        "{} — Today at 8:04 PM\n{}",
        "{}, [21.05.2025 20:04]\n{}\n",
        "{}  0:04\n{}\n",
    ],
)
def test_timestamp_layouts_parse_to_messages_by_speaker(tmp_path, layout):
    content = "\n".join(layout.format(*message) for message in MESSAGES)
    assert read_content(tmp_path, "log.txt", content) == (MESSAGES, {})


def test_irc_log_drops_join_messages(tmp_path):
    content = "[09:01] <@ida> hi\n[09:01] *** raj has joined\n[09:02] <raj> ida: hello\n[09:03] <ida> bye\n"
    expected = [("ida", "hi"), ("raj", "ida: hello"), ("ida", "bye")]
    assert read_content(tmp_path, "room.log", content) == (expected, {"system message": 1})


def test_android_export_joins_lines_and_drops_placeholders(tmp_path):
    bodies = [
        "Ida created a group",
        'Ida changed the subject to "Trip: day 1"',
        "Ida: Bring these\nFood: bread\n\n9:30 Gate: north",
        "Raj: <Medien ausgeschlossen>",
        "Raj: IMG-20250521-WA0003.jpg (file attached)\nOur tent",
        "Raj: This message was deleted",
        "Ida: See you <3 <This message was edited>",
    ]
    texts, dropped_counts = read_content(
        tmp_path, "chat.txt", "".join(f"21/05/2025, 20:04 - {body}\n" for body in bodies)
    )
    assert texts == [("Ida", "Bring these Food: bread 9:30 Gate: north"), ("Raj", "Our tent"), ("Ida", "See you <3")]
    assert dropped_counts == {"system message": 3, "attachment": 1}


def test_android_export_with_mostly_system_messages_is_detected(tmp_path):
    bodies = [*(f"Guest {index} joined" for index in range(9)), "Ida: Welcome", "Raj: Thanks"]
    content = "".join(f"21/05/2025, 20:04 - {body}\n" for body in bodies)
    assert read_content(tmp_path, "chat.txt", content) == (
        [("Ida", "Welcome"), ("Raj", "Thanks")],
        {"system message": 9},
    )


def test_ios_export_drops_system_messages_and_attachments_in_any_language(tmp_path):
    content = (
        "[21.05.25, 20:04:00] Familie: \u200eIda hat die Gruppe erstellt.\r\n"
        "\u200e[21.05.25, 20:04:01] Ida: \u200eBild weggelassen\r\n"
        "\u200e[21.05.25, 20:04:02] Ida: plan.pdf • \u200e3 Seiten \u200eDokument weggelassen\r\n"
        "\u200e[21.05.25, 20:04:03] Raj: Unser Zelt \u200e<Anhang: 0001.jpg>\r\n"
        "[21.05.25, 20:04:04] Ida: Bis bald \u200e<Diese Nachricht wurde bearbeitet.>\r\n"
    )
    expected = [("Raj", "Unser Zelt"), ("Ida", "Bis bald")]
    assert read_content(tmp_path, "_chat.txt", content) == (expected, {"system message": 1, "attachment": 2})


def test_discord_text_drops_banner_embeds_and_footer(tmp_path):
    separator = "=" * 62
    content = (
        f"{separator}\nGuild: Camp\nChannel: gear\n{separator}\n\n[5/21/2025 8:04 PM] ida (pinned)\nNote: one\ntwo\n\n"
        "{Reactions}\n👍\n\n[5/21/2025 8:05 PM] raj\n\n{Attachments}\nhttps://example.org/a.png\n\n"
        f"[5/21/2025 8:06 PM] raj\nthree\n\n{separator}\nExported 3 message(s)\n{separator}\n"
    )
    expected = [("ida", "Note: one two"), ("raj", "three")]
    assert read_content(tmp_path, "gear.txt", content) == (expected, {"system message": 1, "attachment": 1})


def test_timestamps_without_speakers_are_not_chat(tmp_path):
    lines = [f"2025-05-2{day} 08:00 Walked {day} miles before lunch." for day in range(6)]
    assert read_content(tmp_path, "ida.txt", "\n".join(lines))[0] == [("ida", line) for line in lines]


def test_slack_export_resolves_names_and_markup(tmp_path):
    messages = [
        {"type": "message", "ts": "1", "user": "U1", "text": "<@U2> see <https://example.org|this> &amp; <#C1|gear>"},
        {"type": "message", "ts": "2", "user": "U2", "text": "<!here> done"},
        {"type": "message", "subtype": "channel_join", "user": "U2", "text": "<@U2> has joined the channel"},
    ]
    users = [{"id": "U1", "name": "ida", "real_name": "Sam"}, {"id": "U2", "name": "raj", "real_name": "Sam"}]
    write_files(tmp_path, {"users.json": users, "channels.json": [{"name": "gear"}], "gear/2025-05-21.json": messages})
    expected = [("Sam", "@raj see this & #gear"), ("Sam 2", "@here done")]
    assert (
        read_authors_and_texts(tmp_path)
        == read_authors_and_texts(tmp_path / "gear")
        == (expected, {"system message": 1})
    )


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_discord_json_author_is_account_name(tmp_path, is_wrapped):
    ida, raj = {"id": "1", "name": "ida.m"}, {"id": "2", "username": "raj"}
    messages = [
        {"type": "Default", "author": ida, "content": "hi <@2> <:wave:77>", "mentions": [raj]},
        {"type": 19, "author": raj, "content": "hello"},
        {"type": "GuildMemberJoin", "author": raj, "content": "Joined the server."},
    ]
    content = {"guild": {}, "messages": messages} if is_wrapped else messages
    expected = [("ida.m", "hi @raj :wave:"), ("raj", "hello")]
    assert read_content(tmp_path, "gear.json", content) == (expected, {"system message": 1})


@pytest.mark.parametrize(
    "message",
    [
        {"type": "message", "from": "Ida", "from_id": "user1", "text": ["a ", {"type": "bold", "text": "tent"}]},
        {"sender_name": "Ida", "timestamp_ms": 1, "content": "a tent"},
    ],
)
def test_telegram_and_messenger_exports_are_parsed(tmp_path, message):
    assert read_content(tmp_path, "result.json", {"messages": [message]})[0] == [("Ida", "a tent")]


@pytest.mark.parametrize("sender_fields", [{}, {"sender_name": None}])
def test_messenger_message_without_sender_is_dropped(tmp_path, sender_fields):
    messages = [{"sender_name": "Ida", "content": "a tent"}, {**sender_fields, "content": "a rope"}]
    content = json.dumps({"participants": [], "messages": messages}, indent=1)
    assert read_content(tmp_path, "message_1.json", content) == ([("Ida", "a tent")], {"no author": 1})


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('{\n"messages": [\n{"from_id": 1, "text": "a"},\n]\n}', "trailing comma.*line 3"),
        ('{"name": "trip",\n"messages": [\n{"sender_name": "Ida", "content": "a",}\n]}', "trailing comma.*line 3"),
        ('{"messages": [{"sender_name": "Ida", "content": "a"},]}', "trailing comma"),
        ('{\n"participants": []\n}', 'no "messages"'),
        ('{\n"participants": [], "messages": [{"content": "a"}]}', 'no message has "sender_name"'),
        ('{"messages": [{"sender_name": "Ida"}, {"sender_name": 7}]}', 'message 2: "sender_name" must be a string'),
        ('{"messages": [{"sender_name": "Ida", "content": ["a"]}]}', 'message 1: "content" must be a string'),
        ('{"messages": [{"from_id": 1, "text": [{}]}]}', "message 1: a field has an unexpected structure"),
    ],
)
def test_invalid_chat_export_error_names_cause(tmp_path, content, expected_message):
    with pytest.raises(XPropsError, match=expected_message):
        read_content(tmp_path, "result.json", content)


@pytest.mark.parametrize(
    ("file_name", "cues"),
    [
        ("call.vtt", ["<v Ida>We leave</v>", "<v Ida>at <i>dawn</i>.</v>\n<v Raj>Too early.</v>", "<v Ida>No.</v>"]),
        ("call.vtt", ["Ida: We leave", "at dawn.", "Raj: Too early.", "Ida: No."]),
        ("call.srt", ["Ida: We leave\nat <i>dawn</i>.", "- Raj: Too early. [sighs]\n- Ida: No."]),
    ],
)
def test_subtitles_parse_to_sentences_by_speaker(tmp_path, file_name, cues):
    expected = [("Ida", "We leave at dawn."), ("Raj", "Too early."), ("Ida", "No.")]
    assert read_content(tmp_path, file_name, format_subtitles(file_name, cues)) == (expected, {})


def format_subtitles(file_name, cues):
    header, decimal_separator = ("WEBVTT\n\n", ".") if file_name.endswith(".vtt") else ("", ",")
    timing_template = f"00:00:0{{0}}{decimal_separator}000 --> 00:00:0{{0}}{decimal_separator}900"
    return header + "".join(f"{index}\n{timing_template.format(index)}\n{cue}\n\n" for index, cue in enumerate(cues, 1))


def test_unnamed_speakers_in_subtitles_require_option(tmp_path):
    path = write_files(tmp_path, {"film.srt": format_subtitles("film.srt", ["- Ready?\n- No."])}) / "film.srt"
    (options,) = get_suggested_options(read_authors_and_texts, path)
    assert read_authors_and_texts(path, **options)[0] == [("film", "Ready?"), ("film", "No.")]


@pytest.mark.parametrize(
    "layout",
    [
        "{}:\n{}\n{}\n\n",
        "{}:\n{}\n{}\n",
        "{}:\n\n{}\n\n{}\n\n",
        "{}: {}\n{}\n\n",
        "{}.\n{}\n{}\n\n",
        "  {} (V.O.)\n{}\n{}\n\n",
    ],
)
def test_speaker_blocks_parse_to_complete_turns(tmp_path, layout):
    turns = [
        (speaker, f"Line {index} is here.", "Now hear what I say:") for index, speaker in enumerate(["IDA", "RAJ"] * 3)
    ]
    content = "".join(layout.format(*turn) for turn in turns)
    expected = [(speaker, f"{first_line} {second_line}") for speaker, first_line, second_line in turns]
    assert read_content(tmp_path, "play.txt", content) == (expected, {})


def test_sparse_speaker_labels_require_format_option(tmp_path):
    content = "".join(f"{speaker}: One.\n\nTwo.\n\nThree.\n\n" for speaker in ["Ida", "Raj"] * 2)
    path = write_files(tmp_path, {"talk.txt": content}) / "talk.txt"
    blocks_options, prose_options, _ = get_suggested_options(read_authors_and_texts, path)
    assert (
        read_authors_and_texts(path, **blocks_options)[0]
        == [("Ida", "One. Two. Three."), ("Raj", "One. Two. Three.")] * 2
    )
    assert {author for author, _ in read_authors_and_texts(path, **prose_options)[0]} == {"talk"}


def test_unique_labels_require_format_option(tmp_path):
    path = write_files(tmp_path, {"ida.txt": "".join(f"Tip {index}: Rest.\n" for index in range(12))}) / "ida.txt"
    lines_options, _ = get_suggested_options(read_authors_and_texts, path)
    assert read_authors_and_texts(path, **lines_options)[0] == [("ida", f"Tip {index}: Rest.") for index in range(12)]


@pytest.mark.parametrize(
    "lines",
    [
        ["母亲问：“你去哪里？”", "他低声回答：“去河边。”", "天已经黑了。"],
        ["张三：“走吧。”", "李四摇头：“不去。”", "两人都沉默了很久。"],
        ['She said: "Go home."', 'He asked her: "Why?"', "Night fell."],
    ],
)
def test_prose_with_dialogue_has_one_author(tmp_path, lines):
    assert read_content(tmp_path, "ida.txt", "\n".join(lines * 3)) == ([("ida", line) for line in lines * 3], {})


def test_chinese_transcript_preserves_speakers(tmp_path):
    assert (
        read_content(tmp_path, "a.txt", "张三：走吧。\n李四：不去。\n" * 2)[0]
        == [("张三", "走吧。"), ("李四", "不去。")] * 2
    )


@pytest.mark.parametrize("layout", ["<{}> {}", "[{}]: {}", "- {}: {}", "{} - {}", "day 3, 20:04 >> {}: {}"])
def test_unknown_speaker_layout_is_rejected(tmp_path, layout):
    path = write_files(tmp_path, {"log.txt": "\n".join(layout.format(*message) for message in MESSAGES)}) / "log.txt"
    (options,) = get_suggested_options(read_authors_and_texts, path)
    assert len(read_authors_and_texts(path, **options)[0]) == len(MESSAGES)


def test_section_labels_are_not_speakers(tmp_path):
    content = "Ingredients:\nflour\nwater\n\nMethod:\nMix it.\nBake it.\n\n" * 3
    assert {author for author, _ in read_content(tmp_path, "ida.txt", content)[0]} == {"ida"}


def test_block_label_without_colon_is_detected(tmp_path):
    content = "".join(f"{speaker}\nOne came.\nTwo left.\n\n" for speaker in ["Ida Moss", "Raj"] * 2)
    expected = [("Ida Moss", "One came. Two left."), ("Raj", "One came. Two left.")] * 2
    assert read_content(tmp_path, "talk.txt", content) == (expected, {})
