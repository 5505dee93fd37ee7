"""The `extract` command."""

from caem_jax import files
from caem_jax.commands import process
from caem_jax.commands.arguments import Arguments, Parser
from caem_jax.data.extraction import extract_videos, find_videos
from caem_jax.encoders.hub import WEIGHT_FILES
from caem_jax.encoders.pretrained import DEFAULT_MODEL
from caem_jax.errors import some_of
from caem_jax.storage.output_kinds import FEATURES


def define(parser: Parser) -> None:
    parser.text("videos", "A folder of video files, with its subfolders.", required=True)
    parser.text("output", "The HDF5 file to write. Videos that it already holds are kept.", required=True)
    parser.text("encoder", "A CLIP, SigLIP or SigLIP 2 model, by hub name or folder.", DEFAULT_MODEL)
    parser.positive("fps", "Feature rows a second.", 1.0)
    parser.integer("batch_size", "Frames encoded at once.", 8)
    parser.text("index", "The index of `caem search` to copy rows from, if it is not the one in your cache folder.")
    parser.overwrite()


def run(args: Arguments) -> None:
    flags = args.flags
    videos = find_videos(files.absolute(flags.videos))
    output = args.claim(flags.output, FEATURES, [*videos.values(), *_encoder_files(flags.encoder)])
    process.start_jax()
    from caem_jax.encoders.extractor import Extractor
    from caem_jax.search.places import indexed_rows

    extractor = Extractor(flags.encoder, flags.fps, batch_size=flags.batch_size)
    known_rows = indexed_rows(extractor, files.absolute(flags.index) if flags.index else None)
    extracted, kept, broken = extract_videos(videos, output, extractor, known_rows, flags.overwrite)
    print(f"{flags.output}: {len(extracted)} extracted, {len(kept)} already there, {len(broken)} broken")
    if broken:
        print("Broken: " + some_of((path.name for path in broken), 20))


def _encoder_files(encoder: str) -> list[files.Path]:
    return [files.absolute(encoder) / name for name in (*WEIGHT_FILES, "config.json")]
