"""The `check` command."""

from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.data.check import check_corpus, describe_check
from caem_jax.data.corpus import CorpusSettings, load_corpus
from caem_jax.data.words import load_text


def define(parser: Parser) -> None:
    parser.config()
    parser.json()


def run(args: Arguments) -> None:
    config = args.config()
    corpus = load_corpus(config, tolerate_missing=True)
    with corpus.features:
        vocabulary, _ = load_text(config, corpus.usable_queries())
        report = check_corpus(corpus, vocabulary)
    if any(corpus.missing.values()) and not CorpusSettings.of(config).skip_missing:
        report["notes"].append("Training will stop at the videos without features, unless data.skip_missing is set.")
    args.show(report, describe_check)
