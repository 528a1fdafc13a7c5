"""What a record says, whatever the model. There is one reader for each kind of data, and none needs a tokenizer."""

#: By the task's type. They are named here so that a reader's libraries load only when it is used.
READERS = {
    "caption": "flamingo_data.documents.caption:CaptionReader",
    "text": "flamingo_data.documents.text:TextReader",
    "mmc4": "flamingo_data.documents.mmc4:Mmc4Reader",
    "conversation": "flamingo_data.documents.chat.reader:ChatReader",
    "preference": "flamingo_data.documents.chat.pairs:PairReader",
    "interleaved": "flamingo_data.documents.interleaved:InterleavedReader",
}
