"""What is taken out of a video: its sound, clips, previews and timelines."""
