"""What kind of thing a sample's file holds."""

MEDIA_TYPES = {"wav": "audio/wav", "mp4": "video/mp4", "png": "image/png", "gif": "image/gif"}
_TEXT = ("txt", "md", "json", "jsonl")


def kind_of(file_name: str) -> str:
    """One of "audio", "image", "video", "text" and "file"."""
    ending = file_name.rpartition(".")[2]
    return "text" if ending in _TEXT else MEDIA_TYPES.get(ending, "file").partition("/")[0]
