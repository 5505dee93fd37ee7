"""The `evaluate` command."""

from typing import TYPE_CHECKING

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.errors import CaemError
from caem_jax.report.summary import run_summary
from caem_jax.storage import output_kinds

if TYPE_CHECKING:
    from caem_jax.data.corpus import Corpus
    from caem_jax.evaluation.results import Results


def define(parser: Parser) -> None:
    parser.text("model", "A run folder or a model folder.")
    parser.switch("zero_shot", "Score the rule that needs no labels, on the data of --config, in place of a model.")
    parser.text("config", "With --zero_shot: FILE.py or a name such as charades_cd.")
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

    flags = args.flags
    if bool(flags.model) == flags.zero_shot or bool(flags.config) != flags.zero_shot:
        raise CaemError("evaluate needs --model, or else --zero_shot with --config. See `caem evaluate --help`.")
    saved = load_model(flags.model) if flags.model else None
    config = with_overrides(saved.config, args.overrides) if saved else args.config()
    inputs, shift = [flags.model, *input_paths(config)], flags.shift or 0.0
    if flags.output:
        args.claim(flags.output, output_kinds.evaluation([]), inputs)  # The splits are not yet known.
    prints = process.start_jax(args)
    from caem_jax.data.corpus import load_corpus
    from caem_jax.evaluation.reevaluation import Reevaluation
    from caem_jax.evaluation.results import chosen_splits, evaluate_zero_shot

    job = Reevaluation.open(saved, args.overrides, shift) if saved else None
    corpus = job.corpus if job else load_corpus(config, whole_file=True)
    with corpus.features:
        splits = chosen_splits(corpus, [split for split in flags.split.split(",") if split], shift)
        output = flags.output and args.claim(flags.output, output_kinds.evaluation(splits), inputs)
        if job:
            results = job.evaluate(splits)
        else:
            corpus, results = evaluate_zero_shot(corpus, splits, shift)
    if not prints:
        return
    if output:
        _write(output, corpus, results)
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
