"""Where the names of earlier releases are now."""

# An old module path gives the very module that replaced it.
MOVED_MODULES = {
    "caem_jax.configuration": "caem_jax.config.loading",
    "caem_jax.data.annotations": "caem_jax.readers.annotations",
    "caem_jax.data.durations": "caem_jax.readers.durations",
    "caem_jax.data.features": "caem_jax.readers.features",
    "caem_jax.data.fields": "caem_jax.readers.fields",
    "caem_jax.data.layouts": "caem_jax.readers.layouts",
    "caem_jax.data.matching": "caem_jax.readers.matching",
    "caem_jax.data.pipeline": "caem_jax.inputs.pipeline",
    "caem_jax.data.pooling": "caem_jax.inputs.pooling",
    "caem_jax.data.predictions": "caem_jax.readers.predictions",
    "caem_jax.data.query_list": "caem_jax.readers.query_list",
    "caem_jax.data.table": "caem_jax.readers.table",
    "caem_jax.data.tca": "caem_jax.inputs.tca",
    "caem_jax.data.text": "caem_jax.readers.text",
    "caem_jax.data.tokens": "caem_jax.readers.tokens",
    "caem_jax.data.videos": "caem_jax.inputs.videos",
    "caem_jax.data.word_vectors": "caem_jax.readers.word_vectors",
    "caem_jax.defaults": "caem_jax.config.variants",
    "caem_jax.report.scoring": "caem_jax.evaluation.scoring",
    "caem_jax.training.benchmark": "caem_jax.profiling.benchmark",
    "caem_jax.training.devices": "caem_jax.devices",
    "caem_jax.training.evaluation": "caem_jax.evaluation.evaluator",
    "caem_jax.training.examples": "caem_jax.evaluation.examples",
    "caem_jax.training.flops": "caem_jax.profiling.flops",
    "caem_jax.training.reevaluation": "caem_jax.evaluation.reevaluation",
    "caem_jax.training.results": "caem_jax.evaluation.results",
    "caem_jax.training.topology": "caem_jax.profiling.topology",
    "caem_jax.training.traces": "caem_jax._released.traces",
    "caem_jax.training.workload": "caem_jax.profiling.workload",
    "caem_jax.video.extractor": "caem_jax.encoders.extractor",
    "caem_jax.video.pretrained": "caem_jax.encoders.pretrained",
    "caem_jax.video.siglip": "caem_jax.encoders.siglip",
    "caem_jax.video.text_encoder": "caem_jax.encoders.text_encoder",
}

# For a module of today: the names that have left it, each with the module that has it now.
MOVED_NAMES = {
    "caem_jax.commands.process": {"restart_with_huge_pages": "caem_jax._released.process"},
    "caem_jax.commands.sweep": {"logger": "caem_jax.experiments.running"},
    "caem_jax.config.loading": {"PATH_KEYS": "caem_jax._released.key_tables"},
    "caem_jax.devices": {"first_process_first": "caem_jax.training.run"},
    "caem_jax.inference": dict.fromkeys(
        ("BATCH", "LONG_VIDEO", "Moment", "EncodedVideo", "Grounder", "with_inference_overrides", "require_width"),
        "caem_jax.inference.grounder",
    ),
    "caem_jax.inputs.pipeline": dict.fromkeys(("Item", "prefetch"), "caem_jax.inputs.prefetching")
    | dict.fromkeys(("mask_slots", "masked_places"), "caem_jax.inputs.masking"),
    "caem_jax.inputs.pooling": {
        "RELEASE_BINS_PER_TOKEN": "caem_jax.inputs.segments",
        "running_sums": "caem_jax.data.sums",
        "token_count": "caem_jax._released.pooling",
    },
    "caem_jax.inputs.tca": dict.fromkeys(("Edit", "shift", "prepend", "counterfactual"), "caem_jax._released.tca"),
    "caem_jax.readers.text": dict.fromkeys(("MAX_NESTING", "wide_encoding", "decode_line"), "caem_jax._released.text"),
    "caem_jax.storage.run_folder": {"FREE_KEYS": "caem_jax._released.key_tables"},
    "caem_jax.training.loop": {
        "Best": "caem_jax.training.seed_run",
        "checkpoint_arrays": "caem_jax.training.seed_run",
        "Loop": "caem_jax._released.loop",
    },
}
