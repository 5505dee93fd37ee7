"""Our own files: run folders, checkpoints, model folders and exports, and the rule for replacing any output."""
