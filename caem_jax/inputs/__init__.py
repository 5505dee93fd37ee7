"""From prepared videos and sentences to batches: plans, TCA and pooling, on the host or on the devices."""
