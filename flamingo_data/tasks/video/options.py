"""The options of the `video` task, and which of them go together. docs/reference/video.md explains them."""

from __future__ import annotations

from typing import Annotated, Literal, Optional, Union

from pydantic import Field, model_validator

from flamingo_data.common.checks import Count, Flag, Model, NonNegative, Number, Positive, Probability, Text, option
from flamingo_data.errors import ConfigError
from flamingo_data.tasks.video.buckets import FrameSize, Shapes, Table
from flamingo_data.tasks.video.sampling import ResampleSampler
from flamingo_data.text.cleaning import Level

NUM_FRAMES = 16
SIZE = 256
BUCKET_MULTIPLE = 2
RESAMPLING_OPTIONS = ("train_fps", "drop_short_ratio", "min_num_frames")


class FrameOptions(Model):
    """Which frames of a clip are taken, and at what size. `flamingo-data prepare` has these options too."""

    num_frames: Optional[Count] = option(None, f"Frames in an example; by default {NUM_FRAMES}.")
    size: Union[Count, FrameSize, None] = option(None, f"A square's side, or [height, width]; by default {SIZE}.")
    sampler: Literal["window", "resample", "short_clip"] = option("window", "How the frames are chosen.")
    frame_interval: Optional[Count] = option(1, "A window spans num_frames times this many frames.")
    text_add_fps: Flag = option(False, "Set the interval by fps_max, and append the rate to the caption.")
    fps_max: Optional[Annotated[Number, Field(ge=1)]] = option(None, "With text_add_fps, the highest frame rate.")
    train_fps: Optional[Positive] = option(
        None, f"The rate that clips are resampled to; by default {ResampleSampler.train_fps:g}."
    )
    drop_short_ratio: Optional[Probability] = option(
        None, f"The chance that resample skips a short clip; by default {ResampleSampler.drop_short_ratio:g}."
    )
    min_num_frames: Optional[Count] = option(
        None, f"The shortest clip that resample keeps; by default {ResampleSampler.min_num_frames}."
    )
    buckets: Optional[Table] = option(None, "A table of {resolution: {frames: [probability, batch size]}}.")
    bucket_shapes: Optional[Shapes] = option(None, "For a resolution, its own list of [height, width].")
    bucket_multiple: Optional[Count] = option(
        None, f"What the sides of buckets are multiples of; by default {BUCKET_MULTIPLE}."
    )


class VideoTaskOptions(FrameOptions):
    """Clips and images with captions. An option that would have no effect beside the others is refused."""

    image_mode: Optional[Literal["image2video", "image2image"]] = option(
        None, "Whether an image is repeated to a clip's length, as by default, or stays one frame."
    )
    use_img_num: NonNegative = option(0, "Frames of the clip that are appended to it as still images.")
    flip_probability: Probability = option(0.0, "The chance of mirroring a clip.")
    preference: Flag = option(False, "Read pairs of a chosen and a rejected clip, with their scores.")
    caption_field: Optional[Text] = option(None, "The field that holds the caption, if it has an unusual name.")
    require_caption: Flag = option(True, "Skip samples that have no caption.")
    cleaning: Level = option("none", "How much captions are cleaned.")
    keep: Text = option("", "With cleaning: canonicalize, a string that keeps its punctuation.")
    keep_chinese: Flag = option(False, "With cleaning: web, keep CJK ideographs.")
    cfg: Probability = option(0.1, "The share of captions that are emptied, for classifier-free guidance.")
    max_tokens: Union[Count, list[Optional[Count]], None] = option(
        None, "The length of a tokenised caption, or one for each tokenizer; by default the tokenizer's own."
    )

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> VideoTaskOptions:
        if self.cleaning != "canonicalize":
            self._refuse("without cleaning: canonicalize", "keep")
        if self.sampler == "resample":
            self._refuse("with sampler: resample", "frame_interval", "text_add_fps", "fps_max")
        else:
            self._refuse("without sampler: resample", *RESAMPLING_OPTIONS)
        if not self.text_add_fps:
            self._refuse("without text_add_fps: true", "fps_max")
        else:
            self._refuse("with text_add_fps, where fps_max sets the interval", "frame_interval")
            if self.fps_max is None:
                raise ConfigError("text_add_fps needs a cap on the frame rate. Add one, such as fps_max: 16.")
        if self.buckets is None:
            self._refuse("without buckets", "bucket_shapes", "bucket_multiple")
        else:
            self._refuse("with buckets", "drop_short_ratio", "min_num_frames", "num_frames", "size", "image_mode")
            if self.sampler == "short_clip":
                raise ConfigError(
                    "Buckets pad no short clips. Add a shorter bucket, and use sampler: window or resample."
                )
        return self

    def _refuse(self, where: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) not in (None, type(self).model_fields[name].default):
                raise ConfigError(f"{name} has no effect {where}. Remove it.")
