"""The `import` command."""

from caem_jax import files
from caem_jax.commands.arguments import Arguments, Parser


def define(parser: Parser) -> None:
    parser.text("checkpoint", "The authors' state dict, as torch.save wrote it.", required=True)
    parser.config()
    parser.text("output", "The model folder to write.", required=True)
    parser.overwrite()


def run(args: Arguments) -> None:
    from caem_jax.data import splits
    from caem_jax.data.corpus import CorpusSettings
    from caem_jax.data.sources import Sources, input_paths
    from caem_jax.data.words import words_of
    from caem_jax.export.pytorch import import_torch
    from caem_jax.readers.annotations import read_annotations
    from caem_jax.storage.model_folder import save_model
    from caem_jax.storage.output_kinds import MODEL

    config, words = args.config(), set()
    output = args.claim(args.flags.output, MODEL, [args.flags.checkpoint, *input_paths(config)])
    if annotations := Sources.of(config).annotations:  # Optional: their words are then covered too, however rare.
        path, layout = files.absolute(annotations), CorpusSettings.of(config)
        for file in splits.split_files(path).values() if path.is_dir() else [path]:
            words |= words_of(
                query.sentence
                for query in read_annotations(
                    file, fields=layout.fields, unit=layout.unit, encoding=layout.encoding
                ).queries
            )
    save_model(import_torch(args.flags.checkpoint, config, words), output, args.flags.overwrite)
    print(args.flags.output)
