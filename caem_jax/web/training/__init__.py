"""Training on the labels from the page, and the models that come of it."""
