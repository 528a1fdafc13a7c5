"""The tasks of a loader that has a Hugging Face `processor`. Their batches go into `model(**batch)` as they are."""

# By name, as in `tasks.BUILT_IN`.
WITH_PROCESSOR = {
    "conversation": "flamingo_data.tasks.processor.chats:ChatTask",
    "caption": "flamingo_data.tasks.processor.documents:CaptionedImageTask",
    "interleaved": "flamingo_data.tasks.processor.documents:PageTask",
    "mmc4": "flamingo_data.tasks.processor.documents:MatchedPageTask",
    "text": "flamingo_data.tasks.processor.documents:PlainTextTask",
}
