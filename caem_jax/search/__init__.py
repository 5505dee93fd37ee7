"""Searches a folder of videos with a sentence. `library.VideoLibrary` is the way in."""

DEFAULT_RATE = 1.0
MAX_RATE = 60.0
SPARSE_SECONDS = 8  # between the frames of the first pass
CAUTION = "The score only ranks moments. It is not a probability, and does not prove that the event is there."
