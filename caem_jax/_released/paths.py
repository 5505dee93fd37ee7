"""Where the names of earlier releases are now."""

# An old module path gives the very module that replaced it.
MOVED_MODULES = {
    "caem_jax.data.pipeline": "caem_jax.inputs.pipeline",
    "caem_jax.data.pooling": "caem_jax.inputs.pooling",
    "caem_jax.data.tca": "caem_jax.inputs.tca",
    "caem_jax.data.videos": "caem_jax.inputs.videos",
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
}

# For a module of today: the names that have left it, each with the module that has it now.
MOVED_NAMES = {
    "caem_jax.commands.process": {"restart_with_huge_pages": "caem_jax._released.process"},
    "caem_jax.commands.sweep": {"logger": "caem_jax.experiments.running"},
    "caem_jax.devices": {"first_process_first": "caem_jax.training.run"},
    "caem_jax.inputs.pipeline": dict.fromkeys(("Item", "prefetch"), "caem_jax.inputs.prefetching")
    | dict.fromkeys(("mask_slots", "masked_places"), "caem_jax.inputs.masking"),
    "caem_jax.inputs.pooling": {
        "RELEASE_BINS_PER_TOKEN": "caem_jax.inputs.segments",
        "running_sums": "caem_jax.data.sums",
        "token_count": "caem_jax._released.pooling",
    },
    "caem_jax.inputs.tca": dict.fromkeys(("Edit", "shift", "prepend", "counterfactual"), "caem_jax._released.tca"),
    "caem_jax.training.loop": {
        "Best": "caem_jax.training.seed_run",
        "checkpoint_arrays": "caem_jax.training.seed_run",
        "Loop": "caem_jax._released.loop",
    },
}
