"""MMC4's rules for which images and documents are kept, with a processor or without."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.mmc4.layouts import Chat, Page
from flamingo_data.text.encoder import TextEncoder

MATCHING_OPTIONS = ("sim_threshold", "min_num_images", "single_image_drop_probability")
_USUAL_THRESHOLDS = (0.15, 0.2, 0.22, 0.24, 0.26, 0.28, 0.3, 0.35)


class Matching(Task):
    def match_by(self, threshold: float, fewest: int, most: int, drop_probability: float) -> None:
        if fewest > most:
            raise ConfigError(f"min_num_images ({fewest}) must not exceed max_num_images ({most}).")
        self.sim_threshold, self.min_num_images, self.drop_probability = threshold, fewest, drop_probability

    def source_of(self, record: EmbeddedJson, encoder: TextEncoder, limits: Limits) -> Chat | Page:
        return Chat(record, encoder) if "is_gpt" in record.fields else Page(record, encoder, limits, self.sim_threshold)

    def check_count(self, count: int, sample: Sample, is_chat: bool = False) -> None:
        if count < self.min_num_images:
            raise Skip("too_few_images", f"{count} of its images fit, and min_num_images is {self.min_num_images}")
        if count == 1 and not is_chat and sample.chance(self.drop_probability, "single_image"):
            raise Skip("single_image_dropped")

    def threshold_variants(self) -> dict[float, Task]:
        variants = {threshold: copy.copy(self) for threshold in (self.sim_threshold, *_USUAL_THRESHOLDS)}
        for threshold, variant in variants.items():
            variant.sim_threshold = threshold
        return {**variants}

    def matching_options(self) -> dict[str, Any]:
        return dict(zip(MATCHING_OPTIONS, (self.sim_threshold, self.min_num_images, self.drop_probability)))

    def match_as(self, options: Mapping[str, Any]) -> None:
        values = (options.get(name, own) for name, own in self.matching_options().items())
        self.sim_threshold, self.min_num_images, self.drop_probability = values

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "low_similarity" in skipped:
            scale = "Similarities lie between 0 and 1, so it rejects everything. " if self.sim_threshold > 1 else ""
            return (
                f"The similarity threshold is {self.sim_threshold:g}. {scale}Lower it (sim_threshold, or "
                "--mmc4_textsim_threshold); OpenFlamingo's recipe uses 0.24, though its train script defaults to 30."
            )
        if "too_few_images" in skipped or "nothing_to_train" in skipped:
            return "Lower min_num_images, or raise max_tokens."
        if "no_images" in skipped:
            return "Documents need image_base64 in image_info. 'flamingo-data convert mmc4' writes such shards."
        return "An MMC4 sample is one KEY.json with text_list and image_info. Are these shards of another type?"
