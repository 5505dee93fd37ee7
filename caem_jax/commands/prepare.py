"""The `prepare` command."""

from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.data import sources


def define(parser: Parser) -> None:
    parser.config()


def run(args: Arguments) -> None:
    config = args.config()
    sources.feature_paths(config)  # Missing features are reported before anything slow.
    from caem_jax.data.builders import prepare
    from caem_jax.training.data import TrainingData

    corpus = TrainingData.load(config).corpus
    with corpus.features:
        print(prepare(corpus))
