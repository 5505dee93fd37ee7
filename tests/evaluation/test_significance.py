import statistics

import numpy as np
import pytest

from caem_jax.metrics import bootstrap


def coverage(seeds, spread, trials=300, videos=200, random_seed=0):
    """How often the interval holds the true difference, and how often one over videos alone does.

    A query is hit when the sum of normal terms is above 0: its video's and its own, which both systems share; the
    system's on that video; the seed's, whose deviation is `spread`; and noise. Each trial is one "metric".
    """
    random = np.random.default_rng(random_seed)
    video = np.repeat(np.arange(videos), random.integers(1, 7, videos))

    def normal(deviation, count):
        return random.normal(0, deviation, (trials, count))

    shared = normal(0.6, videos)[:, video] + normal(0.6, len(video))

    def system(skill):
        level = skill + shared + normal(0.3, videos)[:, video]
        hits = [level + normal(spread, 1) + normal(0.6, len(video)) > 0 for _ in range(seeds)]
        return [{str(trial): 100.0 * row for trial, row in enumerate(seed)} for seed in hits]

    first, second, names = system(0.1), system(0), video.astype(str).tolist()
    truth = 100 * (statistics.NormalDist(0, (3 * 0.36 + 0.09 + spread**2) ** 0.5).cdf(0.1) - 0.5)
    means = {
        name: np.mean([a[name] - b[name] for a, b in zip(first, second, strict=True)], axis=0) for name in first[0]
    }
    intervals = (
        bootstrap(first, names, second).intervals.values(),
        bootstrap([means], names).intervals.values(),
    )
    return [100 * statistics.fmean(low <= truth <= high for low, high in each) for each in intervals]


@pytest.mark.parametrize(("seeds", "spread"), [(1, 0), (3, 0), (3, 0.15)])
def test_a_95_percent_interval_covers_about_95_percent(seeds, spread):
    both, videos_alone = coverage(seeds, spread, videos=100)
    assert 91.5 <= both <= 98.5  # 300 trials have a standard error of 1.3
    assert videos_alone < 80 or not spread


def test_with_seeds_alone_it_is_welchs_test():
    first, second = ([{"m": np.full(4, float(score))} for score in scores] for scores in ((50, 52, 54), (46, 48, 50)))
    value, interval, p_value = (part["m"] for part in bootstrap(first, list("abcd"), second))
    # t = 4 / sqrt(4/3 + 4/3) = 2.449 on 4 degrees of freedom, whose 97.5% point is 2.776.
    assert value == 4 and p_value == pytest.approx(0.070, abs=0.012)
    assert interval == pytest.approx([-0.53, 8.53], abs=0.3)


def test_a_system_does_not_differ_from_itself():
    scores = [{"m": np.array([0.0, 100, 100])}]
    assert bootstrap(scores, list("abc"), scores) == ({"m": 0}, {"m": [0, 0]}, {"m": 1})
