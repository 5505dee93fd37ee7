"""Evaluating, asking, exporting and importing a model."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from caem_jax import devices, files, metrics
from caem_jax.config.loading import read_settings
from caem_jax.data.corpus import load_corpus, read_files
from caem_jax.encoders.pretrained import DEFAULT_ENCODER
from caem_jax.errors import CaemError, argument, printable, quoted
from caem_jax.evaluation.analysis import export_analysis
from caem_jax.evaluation.reevaluation import Reevaluation
from caem_jax.evaluation.results import chosen_splits, evaluate_zero_shot
from caem_jax.evaluation.run_metrics import as_json
from caem_jax.evaluation.scoring import Paths, absolute_paths, require_one_task
from caem_jax.evaluation.shifts import Shift
from caem_jax.evaluation.summary import run_summary
from caem_jax.inference.grounder import EncodedVideo, Grounder, Moment
from caem_jax.inference.moments import CONFIDENT
from caem_jax.inference.zero_shot import ZeroShot
from caem_jax.readers.annotations import read_queries
from caem_jax.readers.features import Features
from caem_jax.readers.predictions import read_predictions
from caem_jax.storage import exports, outputs
from caem_jax.storage.model_folder import read_saved_model, save_model
from caem_jax.storage.outputs import claim
from caem_jax.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

Predictions = dict[str, dict[Any, list[Moment]]]


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """A model's scores and predictions. It prints as the table that the commands print.

    Attributes:
        metrics: Everything that a run's metrics.json holds.
        folder: The run folder or model folder, or None for zero-shot.
    """

    metrics: dict[str, Any]
    folder: files.Path | None
    _predictions: Callable[[], Predictions] = dataclasses.field(compare=False)

    @classmethod
    def of_run(cls, path: files.PathLike) -> "Result":
        run = RunFolder(path)
        return cls(run.metrics(), run.path, functools.partial(_stored_predictions, run))

    @functools.cached_property
    def predictions(self) -> Predictions:
        """For each split, each query's best moments by the query's id."""
        return self._predictions()

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """By split and metric, in percent, as in `scores["test_ood"]["R@1,IoU=0.5"]`."""
        return self.metrics["splits"]

    def __repr__(self) -> str:
        return run_summary(self.metrics)


def _stored_predictions(run: RunFolder) -> Predictions:
    return {
        file.stem: {line.qid: [Moment(*span) for span in line.spans] for line in read_predictions(file)}
        for file in run.predictions("val").parent.glob("*.jsonl")
    }


def evaluate(
    model: files.PathLike | None = None,
    splits: Sequence[str] | str = (),
    *,
    overrides: Mapping[str, Any] | None = None,
    shift: float = 0.0,
    among: int = 1,
    corpus: bool = False,
    ious: metrics.Numbers | None = None,
    ranks: metrics.Numbers | None = None,
    inclusive: bool | None = None,
    absent: Paths = (),
    reject_below: float | None = None,
    zero_shot: bool = False,
    config: ConfigDict | str | None = None,
    output: files.PathLike | None = None,
    overwrite: bool = False,
) -> Result:
    """Scores a trained model on its own data or on other data, or scores zero-shot.

    Args:
        model: A run folder, a model folder or hf://OWNER/NAME.
        splits: The splits to score. The default is every test split, and val too if none of them has labels.
        overrides: Config keys that need no retraining, such as `data.annotations`, and any class of your own.
        shift: For DCM's test, the seconds of noise to put in front of each test video.
        among: Hides each video among others of its split, so that there are this many in a row.
        corpus: Puts each query to every video of its split, so that a hit must also be in the right one.
        ious: The thresholds of R@k, as in 0.1,0.3,0.5. The default is the run's `eval.ious`, or else 0.3,0.5,0.7.
        ranks: The ranks k of R@k, as in 1,5,10. The default is the run's `eval.ranks`, or else 1,5.
        inclusive: Whether an IoU equal to the threshold is a hit, as on QVHighlights, in place of `eval.inclusive`.
        absent: Files of queries that are not in their video, in place of `data.absent`. They add rejection scores.
        reject_below: The presence below which a query counts as rejected, in place of `eval.reject_below`.
        zero_shot: Scores the rule that needs no labels, on the data of `config`, in place of a model.
        config: With `zero_shot`: what `load_config` returns, or a name that it takes.
        output: A folder for metrics.json and predictions/. By default nothing is written.
        overwrite: Whether files there that caem-jax did not write may be replaced.

    Example:
        print(caem_jax.evaluate("runs/demo", "test_iid", overrides={"caf.weight": 1.5}))
        print(caem_jax.evaluate(zero_shot=True, config="charades_cd:clip"))
    """
    if bool(model) == zero_shot or (config is not None) != zero_shot:
        raise CaemError(
            f"evaluate needs {argument('model')}, or else {argument('zero_shot', True)} with {argument('config')}. See "
            "`caem evaluate --help`."
        )
    require_one_task(absent, corpus)
    rules = {"eval.ious": ious, "eval.ranks": ranks, "eval.inclusive": inclusive, "eval.reject_below": reject_below}
    given: dict[str, Any] = {**rules, "data.absent": absolute_paths(absent) or None}
    as_text = {name: ",".join(map(str, np.ravel(value))) for name, value in given.items() if value is not None}
    overrides = {**(overrides or {}), **as_text}
    saved = read_saved_model(model) if model else None
    settings = saved.settings.changed(overrides) if saved else read_settings(config, overrides)
    inputs = [model, *settings.input_paths()]
    if output:
        claim(output, outputs.evaluation([]), inputs, overwrite)  # The splits are not yet known.
    test = Shift(shift, among, corpus)
    job = Reevaluation(saved, overrides, test) if saved else None
    data = job.corpus if job else load_corpus(settings.data, whole_file=True)
    with data.features:
        chosen = chosen_splits(data, [splits] if isinstance(splits, str) else splits, test)
        target = claim(output, outputs.evaluation(chosen), inputs, overwrite) if output else None
        results = job.evaluate(chosen) if job else evaluate_zero_shot(settings, data, chosen, test)
    if target and devices.is_first_process():
        results.replace_evaluation(target)
    predictions = {
        split: {line["qid"]: [Moment(*span) for span in line["pred_relevant_windows"]] for line in lines}
        for split, lines in results.prediction_lines().items()
    }
    return Result(as_json(results.metrics), files.absolute(model) if model else None, predictions.copy)


class Answer(NamedTuple):
    """What `predict` found for one sentence.

    Attributes:
        query: The sentence.
        moments: Its best moments, best first.
    """

    query: str
    moments: list[Moment]


def predict(
    query: str | None = None,
    *,
    queries: files.PathLike | None = None,
    model: files.PathLike | None = None,
    features: files.PathLike | None = None,
    video_id: str | None = None,
    duration: float | None = None,
    video: files.PathLike | None = None,
    top_k: int = 5,
    window: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    encoder: str | None = None,
    moment_seconds: float | None = None,
    encoding: str = "",
    plot: files.PathLike | None = None,
    overwrite: bool = False,
) -> list[Answer]:
    """Ranks the moments of one video, from files. For arrays or for many calls, use `Grounder` or `ZeroShot`.

    Args:
        query: The sentence to find.
        queries: A file of sentences, in place of `query`.
        model: A run folder, a model folder or hf://OWNER/NAME. Without one, the answer is zero-shot.
        features: The video's features: a file, or several streams joined by commas.
        video_id: Which video, where `features` holds several.
        duration: The video's length in seconds, unless `features` stores it.
        video: A video file, in place of `features`.
        top_k: The most moments to give for each sentence.
        window: As for `Grounder.encode`.
        overrides: As for `Grounder.load`.
        encoder: For zero-shot: a CLIP or SigLIP model. The default is the features' own, or that of search.
        moment_seconds: For zero-shot, a hint: how long a typical moment lasts.
        encoding: The encoding of `queries`, where it is not UTF and the guess is wrong.
        plot: A PNG, PDF or SVG file for the timeline.
        overwrite: Whether a `plot` that caem-jax did not draw may be replaced.

    Example:
        (answer,) = caem_jax.predict("a car turns left", video="clip.mp4")
        print(answer.moments[0])
    """
    if (query is None) == (queries is None) or (features is None) == (video is None):
        raise CaemError(
            f"predict needs one of {argument('query')} and {argument('queries')}, and one of {argument('features')} "
            f"and {argument('video')}."
        )
    if model and (encoder or moment_seconds):
        raise CaemError(
            f"{argument('encoder')} and {argument('moment_seconds')} are for zero-shot. Leave them out, or leave out "
            f"{argument('model')}."
        )
    if not model and (window or overrides):
        raise CaemError(
            f"{argument('window')} and config keys go with {argument('model')}. Zero-shot searches a video of any "
            "length whole."
        )
    source = _OneVideo(video, files.path_list(os.fspath(features or "")), video_id, duration)
    if plot:
        if not os.fspath(plot).lower().endswith((".png", ".pdf", ".svg")):
            raise CaemError(f"{argument('plot')} must end in .png, .pdf or .svg, unlike {os.fspath(plot)!r}.")
        claim(plot, outputs.PICTURE, [model, queries, video, *source.features], overwrite)
    sentences = [query or ""] if queries is None else read_queries(queries, encoding)
    grounder: Grounder | ZeroShot
    if model:
        grounder = Grounder.load(model, overrides=overrides)
        encoded = source.for_model(grounder, window)
    else:
        grounder, encoded = source.for_zero_shot(encoder, moment_seconds)
    found = grounder.ground_many(encoded, sentences, top_k=top_k)
    if isinstance(grounder, ZeroShot) and grounder.has_level:
        for sentence, moments in zip(sentences, found, strict=True):
            if moments[0].score < CONFIDENT:
                unseen = grounder.unseen(encoded, sentence)
                reason = f" The picture does not bear out: {printable(', '.join(unseen))}." if unseen else ""
                logger.warning("Nothing matches %s well. Its moments are only the closest.%s", quoted(sentence), reason)
    if plot:
        from caem_jax.evaluation.report.canvas import plot_answers

        plot_answers(plot, sentences, found, encoded.duration, video)
    return list(map(Answer, sentences, found))


class _OneVideo(NamedTuple):
    """A video file, or else a video in files of features."""

    file: files.PathLike | None
    features: list[files.Path]
    id: str | None
    duration: float | None

    def for_model(self, grounder: Grounder, window: float | None) -> EncodedVideo:
        if self.file:
            return grounder.encode_file(self.file, window=window)
        data = grounder.saved.settings.data
        with Features(self.features, arrays=data.feature_arrays, transpose=data.transpose_features) as features:
            return grounder.encode(*self._read(features), window=window, source=features.location)

    def for_zero_shot(self, encoder: str | None, moment_seconds: float | None) -> tuple[ZeroShot, EncodedVideo]:
        length: dict[str, Any] = {"moment_seconds": moment_seconds} if moment_seconds else {}
        if self.file:
            if not files.absolute(self.file).is_file():  # before a long download
                raise CaemError(f"There is no video file {self.file}. For a folder of videos, use `caem search`.")
            grounder = ZeroShot(encoder or DEFAULT_ENCODER, **length)
            return grounder, grounder.encode_file(self.file)
        with Features(self.features) as features:
            rows, duration = self._read(features)
        made_by = features.extractor or {}
        if not (encoder or made_by):
            raise CaemError(
                f"{features.location} does not say which model made it. Give that as {argument('encoder')}, or a "
                f"{argument('model')}."
            )
        grounder = ZeroShot(encoder or made_by["model"], revision=made_by.get("revision"), **length)
        return grounder, grounder.encode(rows, duration, source=features.location)

    def _read(self, features: Features) -> tuple[Float[np.ndarray, "rows width"], float]:
        rows = features.read(self.id) if self.id else features.read_only_video()
        duration = self.duration or features.duration(self.id or features.videos[0])
        if duration is None:
            raise CaemError(
                f"{features.location} does not say how long the video is. Give {argument('duration')} in seconds."
            )
        return rows, duration


def export(
    model: files.PathLike,
    output: files.PathLike,
    format: str = "model",
    *,
    step: int | None = None,
    split: str | None = None,
    counterfactuals: bool = False,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model for use or analysis elsewhere; docs/files.md describes each format.

    Args:
        model: A run folder, a model folder or hf://OWNER/NAME.
        output: The folder or file to write.
        format: What to write: "model", "npz", "stablehlo", "analysis" or "torch". See docs/files.md.
        step: Takes this checkpoint of a run, in place of the one chosen on val.
        split: For "analysis": the split. The default is the last test split.
        counterfactuals: For "analysis": adds what both branches make of TCA's edits.
        overrides: Config keys that need no retraining.
        overwrite: Whether an `output` that caem-jax did not write may be replaced.

    Example:
        caem_jax.export("runs/demo", "demo.npz", "npz")
    """
    if format not in outputs.EXPORTS:
        raise CaemError(f"There is no format {format!r}. Choose among {', '.join(outputs.EXPORTS)}.")
    if (split or counterfactuals) and format != "analysis":
        given = argument("split" if split else "counterfactuals")
        raise CaemError(f"{given} goes with {argument('format', 'analysis')}. Add that, or remove it.")
    overrides = overrides or {}
    if step:
        from caem_jax.training.seed import model_at_step

        saved = model_at_step(model, step, overrides)
    else:
        saved = read_saved_model(model)
    inputs = [model, *(files.absolute(model) / name for name in outputs.MODEL_FILES)]
    inputs += saved.settings.input_paths() + saved.settings.changed(overrides).input_paths()
    target = claim(output, outputs.EXPORTS[format], inputs, overwrite)
    if format == "analysis":
        job = Reevaluation(saved, overrides)
        with job.corpus.features:
            export_analysis(job, chosen_splits(job.corpus, [split] if split else [])[-1], target, counterfactuals)
        return
    saved = saved.changed(overrides)
    if format != "stablehlo":  # That builds the network, which warns by itself.
        saved.warn_of_other_code()
    if format == "model":
        from caem_jax.evaluation.model_card import write_card

        save_model(saved, target, overwrite)
        write_card(saved, target)
    else:
        writers = {"npz": exports.export_npz, "stablehlo": exports.export_stablehlo, "torch": exports.export_torch}
        writers[format](saved, target)


def import_checkpoint(
    checkpoint: files.PathLike, config: ConfigDict | str, output: files.PathLike, *, overwrite: bool = False
) -> None:
    """Turns the authors' PyTorch state dict into a model folder, as `caem import` does.

    Args:
        checkpoint: The state dict, as `torch.save` wrote it.
        config: A config with the variant `release`. The words of its `data.annotations` get vectors, however rare.
        output: The model folder to write.
        overwrite: Whether files there that caem-jax did not write may be replaced.

    Example:
        caem_jax.import_checkpoint("authors.pkl", "charades_cd:release", "imported")
    """
    settings = read_settings(config)
    target = claim(output, outputs.MODEL, [checkpoint, *settings.input_paths()], overwrite)
    annotations = read_files(settings.data).values() if settings.data.annotations else ()
    queries = [query for file in annotations for query in file.queries]
    save_model(exports.import_torch(checkpoint, settings, queries), target, overwrite)
