"""From annotations and features to checked splits, prepared data and training batches."""
