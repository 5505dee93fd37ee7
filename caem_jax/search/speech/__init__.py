"""The timed text of videos, from their subtitles or transcribed by Whisper."""
