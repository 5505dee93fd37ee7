"""The `evaluate` command."""

from typing import TYPE_CHECKING

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.report.summary import run_summary
from caem_jax.storage import output_kinds

if TYPE_CHECKING:
    from caem_jax.data.corpus import Corpus
    from caem_jax.evaluation.results import Results


def define(parser: Parser) -> None:
    parser.model()
    parser.text("split", "Splits joined by commas. The default is every test split.", "")
    parser.text("output", "A folder for metrics.json and predictions/. By default nothing is written.")
    parser.positive("shift", "DCM's test: put this many seconds of noise in front of each test video.")
    parser.overrides()
    parser.overwrite()
    parser.json()
    process.define_cluster(parser)


def run(args: Arguments) -> None:
    from caem_jax.config.loading import with_overrides
    from caem_jax.data.sources import input_paths
    from caem_jax.storage.model_folder import load_model

    flags, saved = args.flags, load_model(args.flags.model)
    inputs = [flags.model, *input_paths(with_overrides(saved.config, args.overrides))]
    if flags.output:
        args.claim(flags.output, output_kinds.evaluation([]), inputs)  # The splits are not yet known.
    prints = process.start_jax(args)
    from caem_jax.evaluation.reevaluation import Reevaluation

    job = Reevaluation.open(saved, args.overrides, shift=flags.shift or 0.0)
    with job.corpus.features:
        splits = job.splits([split for split in flags.split.split(",") if split])
        output = flags.output and args.claim(flags.output, output_kinds.evaluation(splits), inputs)
        results = job.evaluate(splits)
    if not prints:
        return
    if output:
        _write(output, job.corpus, results)
    args.show(results.metrics, run_summary)


def _write(output: files.Path, corpus: "Corpus", results: "Results") -> None:
    from caem_jax.evaluation.results import write_predictions
    from caem_jax.storage.run_folder import RunFolder

    folder = RunFolder(output)
    older = output_kinds.evaluation_files(output) if output_kinds.evaluation([]).wrote(output) else []
    write_predictions(folder, corpus, results)
    files.write_json(folder.metrics_file, results.metrics)
    for path in older:
        if path.stem not in results.ranked:
            path.unlink()
