"""Video and audio to test with: as arrays, and as the files that people save."""

from fractions import Fraction

import av
import numpy as np

from tiny import picture

RATE = 16_000


def frames(seed, count=4, size=(40, 24)):
    return np.stack([np.asarray(picture(seed * 100 + rank, size)) for rank in range(count)])


def tune(seed, seconds=1.0, rate=RATE):
    """A few notes, which survive any sample rate and codec."""
    times = np.arange(round(seconds * rate)) / rate
    notes = np.random.default_rng(seed).uniform(200, 2000, (3, 1))
    return (np.sin(2 * np.pi * notes * times) * np.sin(notes / 100 * times)).mean(0).astype("f4")


def write_video(path, pictures, fps=2, sound=None, times=None, codec="ffv1", **options):
    """Lossless by default. `times` are in seconds, and `options` go to the encoder."""
    rotation, is_mirrored = options.pop("rotation", 0), options.pop("is_mirrored", False)
    sound_start = options.pop("sound_start", 0)
    with av.open(str(path), "w", options=options.pop("container", {})) as container:
        stream = container.add_stream(codec, fps, options)
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        stream.codec_context.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        if times is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        if rotation or is_mirrored:
            stream.set_display_rotation(rotation, hflip=is_mirrored)
        if sound is not None:
            _add_sound(
                container, sound[None], RATE, "pcm_f32le" if codec == "ffv1" else "aac", sound_start
            )
        for rank, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = rank if times is None else round(times[rank] * 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_audio(path, channels, rate=RATE, codec="pcm_f32le"):
    with av.open(str(path), "w") as container:
        _add_sound(container, np.atleast_2d(channels), rate, codec)
    return path


def _add_sound(container, channels, rate, codec, start=0):
    layout = ["mono", "stereo"][len(channels) - 1]
    stream = container.add_stream(codec, rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
    frame.rate, frame.pts = rate, round(start * rate)
    container.mux([*stream.encode(frame), *stream.encode()])
