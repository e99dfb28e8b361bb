import av
import numpy as np
import pytest
import soundfile
from sounds import RATE, encode, utterance, write

from tff_ad.errors import UserError
from tff_ad.tasks.speech.audio import read_recording

VOICE = utterance(0.5, 0.8, 0.6, 2.4, 0.4)


@pytest.mark.parametrize("gains", [(1, -1), (1, 0), (0, 1), (1, 1, -1, 0)])
def test_inverted_and_silent_channels_do_not_change_the_sound(tmp_path, gains):
    path = write(tmp_path / "a.wav", VOICE[:, None] * gains, subtype="FLOAT")
    np.testing.assert_allclose(read_recording(path).waveform, VOICE, atol=1e-6)


def test_a_voice_on_each_channel_is_kept(tmp_path):
    other = np.roll(VOICE, len(VOICE) // 2) * (VOICE**2 < 1e-4)
    path = write(tmp_path / "a.wav", np.stack([VOICE, other], 1), subtype="FLOAT")
    np.testing.assert_allclose(read_recording(path).waveform, (VOICE + other) / 2, atol=1e-6)


@pytest.mark.parametrize("stated", [0, 20_000, 2 * len(VOICE) + 44, 2**32 - 1])
def test_wav_with_a_placeholder_length_is_read_whole(tmp_path, stated):
    path = write(tmp_path / "a.wav", VOICE)
    expected, content = read_recording(path).waveform, path.read_bytes()
    size = content.index(b"data") + 4
    path.write_bytes(content[:size] + stated.to_bytes(4, "little") + content[size + 4 :])
    np.testing.assert_array_equal(read_recording(path).waveform, expected)


def test_tag_after_a_wavs_sound_is_not_read_as_sound(tmp_path):
    path = write(tmp_path / "a.wav", VOICE)
    path.write_bytes(path.read_bytes() + b"LIST" + (400).to_bytes(4, "little") + b"x" * 400)
    assert len(read_recording(path).waveform) == len(VOICE)


def test_mp3_is_read_past_junk_and_a_change_of_rate(tmp_path):
    first, second = (
        write(tmp_path / f"{rate}.mp3", utterance(0.5, 3, 0.5, rate=rate), rate).read_bytes()
        for rate in (44_100, 22_050)
    )
    (tmp_path / "a.mp3").write_bytes(first[:6000] + b"junk" * 9 + first[6000:] + second)
    waveform = read_recording(tmp_path / "a.mp3").waveform
    assert len(waveform) / RATE == pytest.approx(8, abs=0.3)
    assert waveform[5 * RATE : 7 * RATE].std() == pytest.approx(waveform[RATE : 3 * RATE].std(), rel=0.1)


ENCODINGS = {
    "wav": ("wav", "pcm_s16le", {}),
    "rf64": ("wav", "pcm_s16le", {"rf64": "always"}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "mp3 without a frame count": ("mp3", "libmp3lame", {"write_xing": "0"}),
    "ogg": ("ogg", "libopus", {}),
    "m4a": ("mp4", "aac", {"movflags": "faststart"}),
    "fragmented m4a": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "webm": ("webm", "libopus", {}),
    "live webm": ("webm", "libopus", {"live": "1"}),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_container_is_read_by_its_content_and_refused_when_truncated(tmp_path, encoding):
    container_format, codec, options = ENCODINGS[encoding]
    path = encode(tmp_path / "a.wav", [VOICE], container_format, codec, **options)
    assert len(read_recording(path).waveform) == pytest.approx(len(VOICE), abs=0.15 * RATE)
    content = path.read_bytes()
    for fraction in (0.88, 0.37):
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(UserError, match=r"cut short|not a whole"):
            read_recording(path)


def test_ogg_that_ends_at_a_page_boundary_is_refused(tmp_path):
    path = write(tmp_path / "a.ogg", VOICE)
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"OggS")])
    with pytest.raises(UserError, match="cut short"):
        read_recording(path)


def test_several_tracks_are_refused_with_the_command_that_selects_one(tmp_path):
    with pytest.raises(UserError, match=r"2 audio tracks.*-map 0:a:N"):
        read_recording(encode(tmp_path / "a.m4a", [VOICE, VOICE[::-1]], "mp4", "aac"))


def test_limits_apply_before_decoding(tmp_path, monkeypatch):
    paths = {
        "longer than 2 hours": write(tmp_path / "long.wav", np.zeros(7300 * 10), 10),
        "sample rate of 1,000,000 Hz": write(tmp_path / "rate.wav", np.zeros(100), 1_000_000),
        "40 channels": write(tmp_path / "channels.wav", np.zeros((100, 40))),
    }
    unstated = encode(tmp_path / "live.wav", [VOICE], "webm", "libopus", live="1")
    monkeypatch.setattr(av, "AudioResampler", lambda *arguments, **options: pytest.fail("decoded"))
    for cause, path in paths.items():
        with pytest.raises(UserError, match=cause):
            read_recording(path)
    monkeypatch.setattr("tff_ad.tasks.speech.audio.MAX_SECONDS", 2)
    with pytest.raises(UserError, match="longer than"):
        read_recording(unstated)


def test_playlist_is_not_followed(tmp_path):
    write(tmp_path / "other.wav", VOICE)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(UserError, match="not a whole"):
        read_recording(tmp_path / "list.wav")


def test_a_tag_in_another_encoding_does_not_matter(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", 16_000, 1, "FLOAT") as file:
        file.title = "Muller"
        file.write(VOICE)
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes().replace(b"Muller", b"M\xfcller"))
    np.testing.assert_allclose(read_recording(tmp_path / "a.wav").waveform, VOICE, atol=1e-6)
