"""When a video shows each frame, read from its packets without decoding them."""

from bisect import bisect_left
from dataclasses import dataclass

from av.container import InputContainer
from av.video.stream import VideoStream

from capyflash.frontend.media.limits import MAX_VIDEO_FRAMES, excessive, unreadable


@dataclass(frozen=True)
class Timeline:
    """The video as `frame_count` frames at a constant `rate`, which Qwen's sampling expects.

    If the file's frame rate varies, each of its frames is repeated until the next one is due.
    """

    timestamps: list[int]
    """The presentation time of each of the file's frames, in order."""
    time_base: float
    """The timestamps' unit, in seconds."""
    rate: float
    frame_count: int

    def source_frame(self, index: int) -> int:
        """Which of the file's frames is on screen during the constant-rate frame `index`."""
        middle = self.timestamps[0] + (index + 0.5) / self.rate / self.time_base
        return bisect_left(self.timestamps, middle) - 1


def read_timeline(container: InputContainer, stream: VideoStream) -> Timeline:
    spans = _frame_spans(container, stream)
    if not (spans and stream.time_base and stream.guessed_rate):
        raise unreadable("has no frames")
    stamps, tick = sorted(stamp for stamp, _ in spans), float(stream.time_base)
    seconds = [(stamp - stamps[0]) * tick for stamp in stamps]
    rate = float(stream.average_rate or 0)
    if rate and all(abs(at * rate - index) < 0.25 for index, at in enumerate(seconds)):
        return Timeline(stamps, tick, rate, len(stamps))
    rate = float(stream.guessed_rate)
    # MP4 lists durations in the order of decoding, so the last packet has the last frame's.
    final_hold = max(round(spans[-1][1] * tick * rate), 1)
    return Timeline(stamps, tick, rate, round(seconds[-1] * rate) + final_hold)


def _frame_spans(container: InputContainer, stream: VideoStream) -> list[tuple[int, int]]:
    """The stamp and duration of each frame that is shown, in the order of decoding."""
    spans, reached, broken = [], 0.0, False
    for packet in container.demux():
        stamp, duration = packet.dts if packet.pts is None else packet.pts, packet.duration or 0
        if stamp is None or packet.time_base is None:
            continue
        reached = max(reached, (stamp + duration) * float(packet.time_base))
        if packet.stream.index == stream.index and not packet.is_discard:
            spans.append((stamp, duration))
            broken |= packet.is_corrupt
            if len(spans) > MAX_VIDEO_FRAMES:
                raise excessive(f"has over {MAX_VIDEO_FRAMES:,} frames; shorten it")
    # Most demuxers end quietly where the file does. Headers are only roughly right.
    declared = (container.duration or 0) / 1e6
    if broken or reached < 0.9 * declared - 0.5:
        raise unreadable("is a video with a part missing; copy or export it again")
    return spans
