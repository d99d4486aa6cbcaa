import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.chat.reply import Decoder
from launcher.vocab.encoder import Encoder
from tests.chat.chats import byte_level, pure_python, sentence_piece


@pytest.fixture(scope="module", params=[byte_level, sentence_piece, pure_python])
def encoder(request):
    return Encoder(request.param())


def streamed(reply, ids):
    """The pieces of reasoning, and the pieces of text."""
    pieces = [reply.add(token) for token in ids if not reply.stopped]
    return list(zip(*pieces, reply.finish(), strict=True))


@given(text=st.text("hi a\n龘🦙é", max_size=12))
def test_the_pieces_are_whole_characters_that_join_to_the_text(encoder, text):
    _, pieces = streamed(Decoder(encoder).reply([]), encoder.encode(text))
    assert "".join(pieces) == text


@given(data=st.data())
def test_any_ids_give_the_same_reply_streamed_or_whole(encoder, data):
    likely = encoder.encode("<think></think> hi\n龘")
    ids = data.draw(st.lists(st.sampled_from(likely) | st.integers(0, len(encoder.tokenizer) - 1), max_size=12))
    reasoning, text = streamed(Decoder(encoder).reply([]), ids)
    assert ("".join(reasoning), "".join(text)) == Decoder(encoder).reply([]).finish(ids)


@pytest.mark.parametrize(
    ("prompt", "written", "reasoning", "text"),
    [
        ("q", "\n<think>\nr \n s\n</think>\n\na ", "r \n s", "a "),
        ("q<think>\n", "r</think>a", "r", "a"),
        ("q<think>", "<think>r</think>a", "r", "a"),
        ("q<think>\n", "cut off </th", "cut off </th", ""),
        ("q", "<think>\n\n</think>\n\na", "", "a"),
        ("q<think>\n\n</think>\n\n", "a</think>b", "", "a</think>b"),
        ("q", " use <think>", "", " use <think>"),
        ("q", "<thin", "", "<thin"),
    ],
)
@pytest.mark.parametrize("letter_by_letter", [False, True])
def test_reasoning_is_parted_from_the_answer(prompt, written, reasoning, text, letter_by_letter):
    encoder = Encoder(byte_level())
    ids = [n for part in (written if letter_by_letter else [written]) for n in encoder.encode(part)]
    pieces = streamed(Decoder(encoder).reply(encoder.encode(prompt)), ids)
    assert list(map("".join, pieces)) == [reasoning, text]


@pytest.mark.parametrize(
    ("stops", "text"),
    [(["world"], "hello "), (["o w"], "hell"), (["龘", "ld"], "hello wor"), (["龘!"], "hello world 龘"), (["h"], "")],
)
def test_no_part_of_a_stop_string_is_ever_shown(encoder, stops, text):
    reply = Decoder(encoder).reply([], stops)
    assert "".join(streamed(reply, encoder.encode("hello world 龘"))[1]) == text
    assert reply.stopped == (stops != ["龘!"])


def test_a_continuation_keeps_its_first_space_and_a_chat_answer_does_not():
    encoder = Encoder(sentence_piece())
    word = encoder.tokenizer.convert_tokens_to_ids(["▁hi"])
    assert [Decoder(encoder).reply([], continues=flag).finish(word)[1] for flag in (True, False)] == [" hi", "hi"]


def test_special_tokens_are_left_out_and_other_added_tokens_stay():
    encoder = Encoder(byte_level())
    assert Decoder(encoder).reply([]).finish(encoder.encode("a<|start|><call>b")) == ("", "a<call>b")
