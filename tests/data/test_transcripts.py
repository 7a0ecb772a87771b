import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.readers.cleaning import DroppedRecord
from datamodules.readers.transcripts import parse_transcript, read_play_xml
from xprops.errors import XPropsError
from xprops.records import Text

HYPOTHESIS_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60)
SPEECH_STRATEGY = st.lists(st.sampled_from(["Tea", "café", "10:30", "note:", "don’t", "日本", "😀"]), min_size=1).map(
    " ".join
)
SPEAKER_STRATEGY = st.sampled_from(["Ann", "Mrs. Oak", "007", "Zoë", "THE KING", "小明"])
STAGE_DIRECTION_STRATEGY = st.sampled_from(["", " (off)", " (to all: softly)", " [sighs]"])


@pytest.mark.parametrize(
    ("line", "expected_record"),
    [
        ("\tAnn (on phone): Hi (waves (badly)). Come at 10:30.", Text("Ann", "Hi. Come at 10:30.")),
        ("Ann: Wait. (Knocks). Now.", Text("Ann", "Wait. Now.")),
        ("Ann: Fine :) or not :(", Text("Ann", "Fine :) or not :(")),
        ("[00:12] Ann: Hello.", Text("Ann", "Hello.")),
        ("小明：你好", Text("小明", "你好")),
        ("Scene: A kitchen.", DroppedRecord("scene heading")),
        ("Teleplay: Ann and Bob", DroppedRecord("credits")),
        ("Ann: (Nods.)", DroppedRecord("stage direction")),
        ("(Sign: Closed)", DroppedRecord("stage direction")),
        ("They leave at 10:30.", DroppedRecord("no speaker")),
        ("See https://example.org", DroppedRecord("no speaker")),
    ],
)
def test_line_parses_to_turn_or_dropped_record(line, expected_record):
    assert list(parse_transcript([line])) == [expected_record]


def test_turn_spans_multiple_lines():
    lines = ["ANN:", "Good morning.", "", "Bob: It is not", "morning yet.", "They leave."]
    expected = [Text("ANN", "Good morning."), Text("Bob", "It is not morning yet."), DroppedRecord("no speaker")]
    assert list(parse_transcript(lines)) == expected


@HYPOTHESIS_SETTINGS
@given(
    st.lists(
        st.tuples(
            SPEAKER_STRATEGY, STAGE_DIRECTION_STRATEGY, SPEECH_STRATEGY, STAGE_DIRECTION_STRATEGY, SPEECH_STRATEGY
        ),
        max_size=5,
    )
)
def test_turns_round_trip_without_stage_directions(turns):
    lines = [
        f"{speaker}{label_direction}: {speech_start}{speech_direction} {speech_end}"
        for speaker, label_direction, speech_start, speech_direction, speech_end in turns
    ]
    assert list(parse_transcript(lines)) == [
        Text(speaker, f"{speech_start} {speech_end}") for speaker, _, speech_start, _, speech_end in turns
    ]


@HYPOTHESIS_SETTINGS
@given(st.lists(st.text("AB :()[].\t", max_size=20), max_size=8))
def test_arbitrary_lines_parse_to_at_most_one_normalized_record_each(lines):
    records = list(parse_transcript(lines))
    nonblank_lines = [line for line in lines if line.strip()]
    assert min(1, len(nonblank_lines)) <= len(records) <= len(nonblank_lines)
    for record in records:
        assert isinstance(record, DroppedRecord) or (record.author and record.text == " ".join(record.text.split()))


def test_play_xml_parses_to_one_text_per_speech(tmp_path):
    (tmp_path / "play.xml").write_text(
        "<PLAY><SPEECH><SPEAKER>ANN</SPEAKER><LINE><STAGEDIR>Aside</STAGEDIR> One (I think),</LINE>"
        "<STAGEDIR>Sits</STAGEDIR><LINE>two.</LINE></SPEECH>"
        "<SPEECH><SPEAKER>ANN</SPEAKER><SPEAKER>BOB</SPEAKER><LINE>Aye.</LINE></SPEECH></PLAY>"
    )
    expected = [Text("ANN", "One (I think), two."), DroppedRecord("several speakers")]
    assert list(read_play_xml(tmp_path / "play.xml", None)) == expected


@pytest.mark.parametrize("xml", ["<PLAY>", "<html/>", '<!DOCTYPE a [<!ENTITY b "c">]><SPEECH>&b;</SPEECH>'])
def test_invalid_play_xml_is_rejected(tmp_path, xml):
    (tmp_path / "play.xml").write_text(xml)
    with pytest.raises(XPropsError, match=r"play\.xml"):
        list(read_play_xml(tmp_path / "play.xml", None))
