"""The `export` command."""

import functools
from collections.abc import Callable

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.storage import output_kinds

_KINDS = {
    "model": output_kinds.MODEL,
    "npz": output_kinds.NPZ,
    "stablehlo": output_kinds.STABLEHLO,
    "analysis": output_kinds.ANALYSIS,
    "torch": output_kinds.TORCH,
}


def define(parser: Parser) -> None:
    parser.model()
    parser.text("output", "The folder or file to write.", required=True)
    parser.choice("format", "What to write; see docs/exports.md.", list(_KINDS))
    parser.integer("step", "Take this checkpoint of a run, instead of the one chosen on val.")
    parser.text("split", "For analysis: the split. The default is the last test split.")
    parser.overrides()
    parser.overwrite()


def run(args: Arguments) -> None:
    flags = args.flags
    if flags.split and flags.format != "analysis":
        raise CaemError("--split goes with --format=analysis. Add that, or remove it.")
    process.start_jax()
    from caem_jax.config.loading import with_overrides
    from caem_jax.data.sources import input_paths
    from caem_jax.evaluation.reevaluation import Reevaluation
    from caem_jax.export import analysis, checkpoint, npz, pytorch, stablehlo
    from caem_jax.inference.grounder import with_inference_overrides
    from caem_jax.storage.model_folder import load_model, save_model

    saved = checkpoint.model_at_step(flags.model, flags.step, args.overrides) if flags.step else load_model(flags.model)
    inputs = [flags.model, *input_paths(saved.config), *input_paths(with_overrides(saved.config, args.overrides))]
    output = args.claim(flags.output, _KINDS[flags.format], [*inputs, *_model_files(flags.model)])
    if flags.format == "analysis":
        job = Reevaluation.open(saved, args.overrides)
        with job.corpus.features:
            analysis.export_analysis(job, job.splits([flags.split] if flags.split else [])[-1], output)
    else:
        writers: dict[str, Callable[..., object]] = {
            "model": functools.partial(save_model, overwrite=flags.overwrite),
            "npz": npz.export_npz,
            "stablehlo": stablehlo.export_stablehlo,
            "torch": pytorch.export_torch,
        }
        writers[flags.format](with_inference_overrides(saved, args.overrides), output)
    print(flags.output)


def _model_files(folder: str) -> list[files.Path]:
    return [files.absolute(folder) / name for name in output_kinds.MODEL_FILES]
