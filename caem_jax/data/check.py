"""What `check` reports and `train` logs: the state of every split."""

import collections
from typing import Any

import numpy as np

from caem_jax.data import positions
from caem_jax.data.corpus import Corpus
from caem_jax.data.vocabulary import QueryVectors
from caem_jax.errors import some_of
from caem_jax.readers.annotations import Query


def check_corpus(corpus: Corpus, text: QueryVectors) -> dict[str, Any]:
    videos = {split: {query.video for query in queries} for split, queries in corpus.splits.items()}
    return {
        "features": corpus.describe_features(),
        "files": {name: _check_file(corpus, name) for name in corpus.files},
        "splits": {
            split: _check_split(corpus, text, queries)
            | {
                "absent_queries": len(corpus.asked(split)) - len(queries),
                "videos_shared": {
                    other: n for other in videos if other != split and (n := len(videos[split] & videos[other]))
                },
            }
            for split, queries in corpus.splits.items()
        },
        "notes": [
            *(note for file in corpus.files.values() for note in file.notes),
            *corpus.scan.notes,
            *(["The queries' features are scaled to unit length, as Moment-DETR does."] if text.is_scaled else []),
            *corpus.caveats(),
        ],
    }


def _check_file(corpus: Corpus, name: str) -> dict[str, Any]:
    file = corpus.files[name]
    return {
        "path": str(file.path),
        "layout": file.layout,
        "rows": len(file.rows),
        "clipped": len(file.clipped),
        "dropped": [{"video": row.query.video, "place": row.place, "reason": row.reason} for row in file.dropped],
        "queries_without_features": len(corpus.missing[name]),
        "videos_without_features": sorted({query.video for query in corpus.missing[name]}),
    }


def _check_split(corpus: Corpus, text: QueryVectors, queries: list[Query]) -> dict[str, Any]:
    durations = {query.video: query.duration for query in queries}
    rates = [corpus.scan.rows[video] / duration for video, duration in durations.items()]
    counts: collections.Counter[str] = collections.Counter()
    too_long = 0
    for query in queries:
        words = text.tokenise(query.sentence)
        counts.update(words)
        too_long += len(words) > text.max_words
    unknown = text.unknown(word for word, _ in counts.most_common())
    return {
        "queries": len(queries),
        "videos": len(durations),
        "queries_with_several_moments": sum(len(query.windows) > 1 for query in queries),
        "rows_per_second": dict(
            zip(("min", "median", "max"), np.percentile(rates, [0, 50, 100]).tolist(), strict=True)
        ),
        "words_without_vectors": unknown,
        "share_of_words_without_vectors": 100 * sum(counts[word] for word in unknown) / counts.total(),
        "queries_cut": too_long,
        "position_bias": _position_bias(queries) if queries[0].windows else None,
    }


def _position_bias(queries: list[Query]) -> dict[str, Any]:
    moments, owner = positions.every_moment(queries)
    window, recall = positions.best_fixed_window(moments, owner)
    thirds, _ = np.histogram(moments.mean(axis=1), 3, (0, 1))
    return {
        "best_fixed_window": window,
        "R@1,IoU=0.5": recall,
        "midpoints_by_third": (100 * thirds / len(moments)).tolist(),
    }


def describe_check(report: dict[str, Any]) -> str:
    lines = [f"Features: {report['features']['name']}, {report['features']['width']} wide"]
    for name in dict.fromkeys([*report["files"], *report["splits"]]):
        lines.append(f"{name}:")
        if file := report["files"].get(name):
            lines += _file_lines(file)
        if split := report["splits"].get(name):
            lines += _split_lines(split)
    return "\n".join(lines + report["notes"])


def _file_lines(file: dict[str, Any]) -> list[str]:
    lines = [
        f"  {file['rows']:,} rows in {file['path']}: {file['clipped']:,} clipped, {len(file['dropped']):,} dropped"
    ]
    if file["dropped"]:
        lines.append(
            "  dropped: " + some_of(("{video} ({place}): {reason}".format(**row) for row in file["dropped"]), 8)
        )
    if absent := file["videos_without_features"]:
        lines.append(
            f"  without features: {len(absent):,} videos ({some_of(absent, 3)}), "
            f"{file['queries_without_features']:,} queries"
        )
    return lines


def _split_lines(split: dict[str, Any]) -> list[str]:
    rate = "{median:.2f} rows a second ({min:.2f} to {max:.2f})".format(**split["rows_per_second"])
    lines = [f"  in use: {split['queries']:,} queries of {split['videos']:,} videos, {rate}"]
    if several := split["queries_with_several_moments"]:
        lines.append(f"  {several:,} queries have several moments")
    if split["absent_queries"]:
        lines.append(f"  {split['absent_queries']:,} further queries are absent from their video")
    if unknown := split["words_without_vectors"]:
        lines.append(f"  without vectors: {split['share_of_words_without_vectors']:.2f}% of words ({some_of(unknown)})")
    if split["queries_cut"]:
        lines.append(f"  {split['queries_cut']:,} queries are cut to data.max_words")
    if shared := split["videos_shared"]:
        lines.append("  shares videos with " + ", ".join(f"{other} ({count:,})" for other, count in shared.items()))
    if bias := split["position_bias"]:
        lines.append(
            "  position bias: midpoints by third {:.0f}% / {:.0f}% / {:.0f}%; ".format(*bias["midpoints_by_third"])
            + "its own best fixed window [{:.2f}, {:.2f}] ".format(*bias["best_fixed_window"])
            + f"scores {bias['R@1,IoU=0.5']:.1f} (R@1, IoU 0.5)"
        )
    if ceiling := split.get("ceiling"):
        scores = ", ".join(f"{name} {value:.1f}" for name, value in ceiling.items())
        lines.append(f"  the best that the model's grid allows, before any offsets: {scores}")
    return lines
