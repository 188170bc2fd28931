"""Videos that the `ffmpeg` program makes give the frames that it shows, and it shows ours as they were written."""

import io
import struct

import av
import numpy as np
import pytest

from tests.support import sources
from tests.support.clips import ffmpeg, needs_ffmpeg, shown_by_ffmpeg
from trainer.data import clips
from trainer.errors import InputError

pytestmark = needs_ffmpeg
H264 = "-c:v libx264 -preset veryfast -g 12 -bf 3 -pix_fmt yuv420p"
BT709 = "-colorspace bt709 -color_primaries bt709 -color_trc bt709"
SOUND = "-f lavfi -i sine=duration=3"
TONE_MAPPING = (
    "zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:peak=4.926:desat=0,"
    "zscale=t=bt709:agamma=0,format=gbrp16le"
)


def pattern(size="96x64", seconds=2, rate=30):
    """Its colours are strong, no two frames are alike, and no turn or mirror leaves it as it is."""
    return f"-f lavfi -i testsrc2=size={size}:rate={rate}:duration={seconds},scroll=h=0.03,format=rgb24"


def loaded(file, fps=None, start=0, frames=None, size=None):
    data = file.read_bytes()
    facts = clips.measure(data, 256, decodes=True)
    fps = fps or facts["frames"] / facts["seconds"]
    window = clips.Window(start, frames or int(clips.frames_in(facts["seconds"], fps)), fps)
    planes = clips.read_window(data, window, size or (facts["width"], facts["height"]))
    return np.stack(list(map(clips.on_white, planes)), 1)


def difference(ours, theirs):
    """In levels, of the frame that differs most."""
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(int) - theirs).mean((0, 2, 3)).max()


@pytest.mark.parametrize(
    ("name", "making", "size"),
    [
        ("plain.mp4", f"{pattern()} {H264}", (96, 64)),
        ("longer_sound.mov", f"{SOUND} {pattern()} -map 0 -map 1 {H264}", (96, 64)),
        ("ntsc.mkv", f"{pattern(rate='30000/1001')} {H264}", (96, 64)),
        ("late_start.mkv", f"{pattern()} {H264} -output_ts_offset 7.3", (96, 64)),
        ("late_start.mp4", f"{pattern()} {H264} -output_ts_offset 7.3", (96, 64)),
        ("fragments.mp4", f"{pattern()} {H264} -movflags frag_keyframe+empty_moov", (96, 64)),
        ("no_duration.webm", f"{pattern()} -c:v libvpx-vp9 -deadline realtime -pix_fmt yuv420p -live 1", (96, 64)),
        ("vp8.webm", f"{pattern()} -c:v libvpx -pix_fmt yuv420p", (96, 64)),
        (
            "odd.webm",
            f"{pattern()} -vf scale=95:63,setsar=1 -c:v libvpx-vp9 -deadline realtime -pix_fmt yuv420p",
            (95, 63),
        ),
        ("odd.mp4", f"{pattern()} -vf scale=95:63,setsar=1 {H264} -pix_fmt yuv444p", (95, 63)),
        ("anamorphic.mp4", f"{pattern()} -vf setsar=4/3 {H264}", (128, 64)),
        ("anamorphic.mkv", f"{pattern()} -vf setsar=4/3 {H264}", (128, 64)),
        ("full_range.mp4", f"{pattern()} -vf scale=out_range=full {H264} -color_range pc", (96, 64)),
        ("full_range.webm", f"{pattern()} -vf scale=out_range=full -deadline realtime -color_range pc", (96, 64)),
        ("small_bt709.mp4", f"{pattern()} -vf scale=out_color_matrix=bt709 {H264} {BT709}", (96, 64)),
        ("open_gop.mp4", f"{pattern()} -c:v libx265 -pix_fmt yuv420p10le -x265-params log-level=0:keyint=12", (96, 64)),
        ("prores.mov", f"{pattern()} -c:v prores_ks", (96, 64)),
        ("animated.gif", pattern(rate=20), (96, 64)),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_video_gives_the_frames_that_ffmpeg_shows(tmp_path, name, making, size):
    ffmpeg(making, file := tmp_path / name)
    shown = shown_by_ffmpeg(file, size)
    assert difference(shown[:, 1:], shown[:, :-1]) > 10
    assert difference(loaded(file), shown) < 1
    for start in (10, 11, 12, 13, 30):  # around a keyframe
        assert difference(loaded(file, start=start, frames=5), shown[:, start : start + 5]) < 1


@pytest.mark.parametrize("fps", [8, 16, 24, 50])
def test_a_variable_rate_gives_the_frames_of_the_fps_filter(tmp_path, fps):
    uneven = r"select=lt(n\,15)+gt(n\,44)+not(mod(n\,4))"
    ffmpeg(pattern(), f"-vf {uneven} -vsync vfr {H264}", file := tmp_path / "a.mp4")
    shown = shown_by_ffmpeg(file, (96, 64), f"fps={fps}")
    assert difference(loaded(file, fps), shown) < 1
    assert difference(loaded(file, fps, 7, 9), shown[:, 7:16]) < 1


def test_rounded_timestamps_do_not_make_a_motion_uneven(tmp_path):
    ffmpeg(pattern(), H264, file := tmp_path / "a.mkv")
    assert difference(loaded(file, 15), shown_by_ffmpeg(file, (96, 64))[:, ::2]) < 1


def test_what_an_edit_list_cuts_and_cover_art_are_not_frames(tmp_path):
    ffmpeg(pattern(), H264, whole := tmp_path / "whole.mp4")
    ffmpeg("-ss 0.5 -i", whole, "-c copy", trimmed := tmp_path / "trimmed.mp4")
    assert difference(loaded(trimmed), shown_by_ffmpeg(whole, (96, 64))[:, 15:]) < 1
    ffmpeg(pattern("320x240"), "-frames:v 1", cover := tmp_path / "cover.jpg")
    attached = "-map 0 -map 1 -c copy -disposition:v:0 attached_pic"
    ffmpeg("-i", cover, "-i", whole, attached, covered := tmp_path / "covered.mp4")
    assert np.array_equal(loaded(covered), loaded(whole))
    ffmpeg("-i", cover, SOUND, attached, "-c:a aac", song := tmp_path / "song.mp4")
    with pytest.raises(ValueError, match="no video stream"):
        loaded(song)


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0)])
def test_a_turned_or_mirrored_video_is_upright(tmp_path, matrix):
    # ffmpeg turns a frame before it scales the colour planes up, which would shift those of 4:2:0.
    ffmpeg(pattern(seconds=0.3), H264, "-pix_fmt yuv444p", file := tmp_path / "a.mp4")
    data, (a, b, c, d) = bytearray(file.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)  # ffmpeg's option differs by its version
    file.write_bytes(data)
    size = (96, 64) if a else (64, 96)
    assert difference(loaded(file), shown_by_ffmpeg(file, size)) < 1.5
    example = sources.read(tmp_path, frames=9, resolution=32, default_caption="").example(0)
    half = shown_by_ffmpeg(file, (size[0] // 2, size[1] // 2))
    middle = half[..., 8:40] if a else half[..., 8:40, :]
    assert example.original_size == size and difference(((example.clip + 1) * 127.5).round().numpy(), middle) < 1.5


def test_untagged_hd_is_bt709(tmp_path):
    untagged = "-colorspace unknown -color_primaries unknown -color_trc unknown"
    ffmpeg(pattern("1280x720", 0.1), f"-vf scale=out_color_matrix=bt709 {H264} {untagged}", file := tmp_path / "a.mp4")
    ours = loaded(file, size=(320, 180))
    assert difference(ours, shown_by_ffmpeg(file, (320, 180), scaling=":in_color_matrix=bt709")) < 1
    assert difference(ours, shown_by_ffmpeg(file, (320, 180), scaling=":in_color_matrix=bt601")) > 5


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67", "bt2020-10"])
def test_hdr_and_wide_colours_are_brought_to_an_ordinary_screen(tmp_path, transfer):
    # Pure primaries would only test how the two round near black, where the gamma is steepest.
    pale = "lutrgb=r=val*0.7+70:g=val*0.7+60:b=val*0.7+50,format=gbrp"
    widened = f"zscale=tin=bt709:pin=bt709:t={transfer}:p=bt2020:m=bt2020nc:r=tv:npl=600,format=yuv444p10le"
    tags = f"-colorspace bt2020nc -color_primaries bt2020 -color_trc {transfer}"
    file = tmp_path / "a.mp4"
    ffmpeg(pattern(seconds=0.2), f"-vf {pale},{widened} -c:v libx265 -x265-params log-level=0 {tags}", file)
    filters = "zscale=t=bt709:p=bt709,format=gbrp16le" if transfer == "bt2020-10" else TONE_MAPPING
    assert difference(loaded(file), shown_by_ffmpeg(file, (96, 64), filters)) < 2
    assert difference(loaded(file), shown_by_ffmpeg(file, (96, 64))) > 8


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.gif"])
def test_a_cut_file_is_named(tmp_path, name):
    ffmpeg(pattern(seconds=1), "-deadline realtime", file := tmp_path / name)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=rf"{name} \(.*(cut|damaged|truncated)"):
        sources.read(tmp_path, frames=5, default_caption="")


@pytest.mark.parametrize("size", [(64, 48), (63, 47)])
def test_a_written_clip_is_tagged_and_starts_at_once(tmp_path, size):
    frames = np.zeros((7, size[1], size[0], 3), np.uint8)
    frames[:] = np.array(
        [(220, 45, 45), (40, 170, 70), (45, 90, 225), (255, 255, 255), (0, 0, 0), *[(9, 200, 99)] * 2]
    )[:, None, None]
    (file := tmp_path / "a.mp4").write_bytes(clips.encode_mp4(frames, 23.976))
    data = clips.encode_mp4(frames, 23.976)
    assert data == file.read_bytes() and data.index(b"moov") < data.index(b"mdat")
    shown = shown_by_ffmpeg(file, (64, 48))[..., : size[1], : size[0]]
    assert difference(shown, frames.transpose(3, 0, 1, 2)) < 2.5
    with av.open(io.BytesIO(data)) as container:
        [stream] = container.streams
        assert (stream.name, stream.pix_fmt, stream.width, stream.height) == ("h264", "yuv420p", 64, 48)
        assert (stream.colorspace, stream.color_primaries, stream.color_trc, stream.color_range) == (1, 1, 1, 1)
        assert float(stream.average_rate) == pytest.approx(23.976, abs=1e-3)
