"""How training on the demo data ends: a report, and one answered query."""

from ml_collections import ConfigDict

from caem_jax.data import sources
from caem_jax.inference.grounder import Grounder
from caem_jax.readers.annotations import read_annotations
from caem_jax.readers.features import Features
from caem_jax.report.page import write_report
from caem_jax.storage.run_folder import RunFolder


def finish(config: ConfigDict, workdir: str) -> None:
    run = RunFolder(workdir)
    write_report([run.path], run.path / "report")
    print(f"Report: {workdir}/report/index.html")
    query = read_annotations(run.truth(list(run.metrics()["splits"])[-1])).queries[0]
    with Features(sources.feature_paths(config)) as features:
        best = Grounder.load(run.path).ground(features.read(query.video), query.sentence, duration=query.duration)[0]
    start, end = query.windows[0]
    print(f'\nQuery:  "{query.sentence}" in {query.video} ({query.duration:.1f} s)')
    print(f"Answer: {best.start:.1f} to {best.end:.1f} s, score {best.score:.2f} (truth: {start:.1f} to {end:.1f} s)")
