"""Membership inference by subject: can a low loss tell who was trained on? (Yeom et al., 2018)"""

import numpy as np
import pandas as pd

from tff_ad.metrics.classification import Scores, scores_of


def membership_guesses(examples: pd.DataFrame, losses: np.ndarray) -> pd.DataFrame:
    """A row a subject, with `member` and the attacker's `guess` from 0 to 1: the rank of their loss within their class.

    `examples` has `subject`, `target` and `trained_on`. Ranked across classes, an easy class would pass as seen.
    """
    people = examples.assign(loss=losses).groupby("subject")
    table = people.agg(target=("target", "max"), member=("trained_on", "any"), loss=("loss", "mean")).reset_index()
    ranks = table.groupby("target")["loss"]
    return table.assign(guess=(ranks.rank(ascending=False) - 0.5) / ranks.transform("size"))


def audit_scores(guesses: pd.DataFrame) -> Scores:
    """Their AUC is the attack's: 0.5 if it learns nothing."""
    guess = guesses["guess"].to_numpy()
    return scores_of(guesses.assign(target=guesses["member"].astype(int)), np.stack([1 - guess, guess], 1))
