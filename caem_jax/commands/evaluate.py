"""The `evaluate` command."""

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.report.summary import run_summary


def define(parser: Parser) -> None:
    parser.model()
    parser.text("split", "Splits joined by commas. The default is every test split.", "")
    parser.text("output", "A folder for metrics.json and predictions/. By default nothing is written.")
    parser.overrides()
    parser.json()
    process.define_cluster(parser)


def run(args: Arguments) -> None:
    from caem_jax.errors import CaemError
    from caem_jax.storage.model_folder import load_model
    from caem_jax.storage.run_folder import RunFolder

    saved, output = load_model(args.flags.model), RunFolder(args.flags.output) if args.flags.output else None
    if output and output.config_file.exists():
        raise CaemError(f"{output.path} is a run folder, whose results must stay as they are. Choose another --output.")
    prints = process.start_jax(args)
    from caem_jax.evaluation.reevaluation import Reevaluation
    from caem_jax.evaluation.results import write_predictions

    job = Reevaluation.open(saved, args.overrides)
    with job.corpus.features:
        results = job.evaluate([split for split in args.flags.split.split(",") if split])
    if not prints:
        return
    if output:
        write_predictions(output, job.corpus, results)
        files.write_json(output.metrics_file, results.metrics)
    args.show(results.metrics, run_summary)
