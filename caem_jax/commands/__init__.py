"""One module a command, each with `define(parser)` and `run(args)`. They import heavy libraries late."""

COMMANDS = {
    "search": "Finds the moments that a sentence describes in a folder of videos; needs no labels.",
    "serve": "Opens a page to search, watch and label a folder of videos, and to train on the labels.",
    "train": "Prepares data, trains or resumes, and scores the chosen checkpoint.",
    "check": "Reports on the data without training.",
    "prepare": "Builds the TFDS data set.",
    "evaluate": "Scores a trained model, also on other data.",
    "predict": "Ranks the moments of a video for a query.",
    "score": "Scores anyone's predictions; needs no model.",
    "export": "Writes a model for use or analysis elsewhere.",
    "import": "Turns the authors' PyTorch state dict into a model folder.",
    "extract": "Encodes a folder of videos into one HDF5 file of features.",
    "sweep": "Runs one of the paper's studies over seeds.",
    "report": "Writes tables, figures and a web page from run folders.",
    "benchmark": "Measures speed and memory here, or compiles for a TPU.",
    "verify": "Checks that this machine's devices compute, learn and resume, and times them.",
}
