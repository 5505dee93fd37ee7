"""Searches a folder of videos with a sentence. `library.VideoLibrary` is the way in."""

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
DEFAULT_RATE = 1.0
MAX_RATE = 60.0
CAUTION = "The score only ranks moments. It is not a probability, and does not prove that the event is there."
