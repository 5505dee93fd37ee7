"""What our recipes add to the paper's batches: excerpts, absence, rarity, further moments and saliency."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from caem_jax.data import excerpts, positions
from caem_jax.data.batches import Examples, Picks, TrainBatches, Views
from caem_jax.data.excerpts import Excerpts
from caem_jax.data.footage import window_sizes
from caem_jax.data.moved_labels import SaliencyLabels, moved_moments
from caem_jax.paper import tca
from caem_jax.paper.tca import Edits

_DRAWS_OF_EXCERPTS = 8  # its size, its place, the other excerpt's place, the kind of edit, and four for that edit


class RecipeBatches(TrainBatches):
    """The batches of our recipes. With the paper's settings, one moment a query and no ratings, they are its own."""

    @functools.cached_property
    def _labelled(self) -> excerpts.KnownMoments:
        return excerpts.KnownMoments(self.queries)

    @functools.cached_property
    def _saliency(self) -> SaliencyLabels | None:
        return SaliencyLabels(self.queries) if any(query.saliency for query in self.queries) else None

    @functools.cached_property
    def _density(self) -> Float[np.ndarray, "bins bins"]:
        return positions.position_density(self._moments[self._first_window])

    @functools.cached_property
    def _mean_rarity(self) -> float:
        return self._rarity(self._moments[self._first_window]).mean()

    def _rarity(self, moments: Float[np.ndarray, "*shape 2"]) -> Float[np.ndarray, "*shape"]:
        return positions.rarity(moments, self._density) ** self.settings.rarity

    def _views(self, picks: Picks) -> Views:
        """Each example's excerpt and its edit, which may also be other footage around the moment or without it."""
        settings = self.settings
        if not (settings.excerpts or settings.tca_surround or settings.tca_absent):
            return super()._views(picks)
        rows = picks.rows
        draws = picks.draw(_DRAWS_OF_EXCERPTS, use=4)
        size_draw, place, other_place, kind = draws[:, :4].T
        duration = self._seconds[rows]
        seconds = picks.moment * duration[:, None]
        sizes = window_sizes(self._sizes.footage) if self._sizes.footage.window else [np.inf]
        own = Excerpts.around(seconds, duration, excerpts.sizes_for(seconds, sizes, size_draw), place)
        factual, edits, is_edited, _ = super()._views(picks._replace(moment=own.label))
        edits = own.of_video(edits)

        other_duration = self._seconds[picks.other_rows]
        other_moment = self._moments[self._first_window[picks.other_rows]] * other_duration[:, None]
        other = Excerpts.around(other_moment, other_duration, own.size, other_place)
        first = draws[:, 4] * (duration - own.seconds)
        elsewhere = own._replace(first=first, last=first + own.seconds)

        def lacks(shown: Excerpts, of_rows: Int[np.ndarray, " batch"]) -> Bool[np.ndarray, " batch"]:
            names = [self.queries[row].video for row in of_rows]
            return self._labelled.lacks(names, [self.queries[row].sentence for row in rows], shown)

        # Where two apply, the later one wins.
        is_other_free = lacks(other, picks.other_rows)
        for applies, edit in (
            ((kind > 1 - settings.tca_surround) & is_other_free, excerpts.surrounded(own, other, draws[:, 4:])),
            ((kind < settings.tca_absent) & is_other_free, excerpts.without_moment(other, duration, True)),
            (
                (kind < settings.tca_absent / 2) & lacks(elsewhere, rows),
                excerpts.without_moment(elsewhere, duration, False),
            ),
        ):
            edits = tca.where(applies, edit, edits)
            is_edited = is_edited | applies
        return Views(own.of_video(factual), edits, is_edited, self._videos_of(picks, edits))

    def _examples(self, picks: Picks, views: Sequence[Edits], size: int) -> Examples:
        plain = super()._examples(picks, views, size)
        weight = plain.weight * (self._rarity(plain.moment) / self._mean_rarity).astype(np.float32)
        return plain._replace(weight=weight, further=self._further(picks, views), saliency=self._levels(picks, views))

    def _further(self, picks: Picks, views: Sequence[Edits]) -> Float[np.ndarray, "batch views further 2"] | None:
        """Each query's moments but for the drawn one, in each view. Of too many, those that follow it count."""
        after = np.arange(1, min(int(self._window_count.max()), self.settings.moments))
        if not len(after):
            return None
        first = self._first_window[picks.rows, None]
        count = self._window_count[picks.rows, None]
        others = self._moments[first + (picks.window[:, None] - first + after) % count] * (after < count)[..., None]
        return np.stack([moved_moments(view, others, len(after)) for view in views], axis=1, dtype=np.float32)

    def _levels(self, picks: Picks, views: Sequence[Edits]) -> Float[np.ndarray, "batch views parts"] | None:
        if self._saliency is None:
            return None
        parts = self.store.sampling.tokens
        return np.stack([self._saliency.moved(view, picks.rows, parts) for view in views], axis=1, dtype=np.float32)
