"""The user's file of labels, with its history and the footage that each label belongs to."""
