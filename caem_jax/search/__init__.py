"""Searches a folder of videos with a sentence. `library.VideoLibrary` is the way in."""

DEFAULT_RATE = 1.0
DEFAULT_TRANSCRIBER = "openai/whisper-base"
SOURCES = ("picture", "speech")
MAX_RATE = 60.0
SPARSE_SECONDS = 8  # between the frames of the first pass
CAUTION = "The score ranks moments. It is not a probability, and does not prove that the event is there."
NO_LEVEL = "No level for a match is known for this encoder, so it cannot tell whether a moment is there at all."
UNKNOWN_WORDS = "The encoder knows few of these words, so only a very close picture counts as a match. Try other words."
NO_TEXT = "None of these videos has subtitles or a transcript, so there is no speech to search."
ONLY_SAID = "No subtitle or transcript has the words in quotation marks. To search more widely, leave the marks out."
