"""Why a site refuses. Only a reason's code leaves it, since an error's own text may name a patient's file."""

import contextlib
import enum
from collections.abc import Iterator

from tff_ad.errors import UserError


class Reason(enum.Enum):
    """Each value follows a site's name."""

    RESTARTED = "has been restarted"
    VERSION = "runs another version of tff-ad"
    REQUEST = "was sent a request that it does not know"
    SETTINGS = "does not accept these settings: it runs only installed code, and only settings that sites share"
    TASK = "serves another --task"
    PRETRAINED = "was not started with this --model, or has other pretrained weights"
    SITES = "lists other sites in its kit.toml than the coordinator does"
    PEER_KEY = "was given a key that the site in question has not signed"
    PEER_KEY_CHANGED = "was given a signing key of another site that differs from the one it has pinned"
    OTHER_CONSORTIUM = "found that the sites' --out directories belong to different consortia"
    ALTERED_TOTAL = "was sent a total that is not the sum of the sites' replies"
    SYNTHETIC = "serves synthetic data, and other sites real data. Start it with --data"
    SYNTHETIC_PEER = "serves real data, and another site synthetic data. Start that site with --data"
    FEW_SITES = "has not set fewer_than_three_sites = true in its kit.toml"
    UNMASKED = "has not set unmasked_updates = true in its kit.toml"
    SITE_FIGURES = "has not set site_figures = true in its kit.toml"
    NOT_A_SUM = "cannot mask this rule's updates. It needs --unmasked, and each site's consent"
    FEW_SUBJECTS = "has fewer subjects to train or test on than the least_subjects of its kit.toml"
    TASK_OPTIONS = "would have other files or subjects under these task options. It must be started with the same ones"
    TEST_SET = (
        "found that the sites have under 5 controls or patients to test on, or from under 3 sites, so that results "
        "could single one out. Increase --test_fraction, or have every site set fewer_than_three_sites = true"
    )
    DIFFERENCE = (
        "found that the training or test subjects differ from those of an earlier result by under 5 subjects, or at "
        "under 3 sites, so that subtraction could single one out. Use that run's split, or one that differs more"
    )
    FAIR_GROUPS = (
        "found under 2 groups for --fair_groups with 5 training subjects from 3 sites each, or that a site gives sex "
        "as a code and not as female and male"
    )
    SCREENING = (
        "found a kind of input, such as a plane, that under 5 subjects or under 3 sites have or lack, whose "
        "statistics the exported model would hold. The sites must prepare their data alike"
    )
    TOO_LARGE = "has a reply that exceeds the limit on a message's size. Use a smaller model"
    DATA = "cannot use its data for this: its labels may not fit --classes, or its own split may share subjects"
    DATA_CHANGED = "has other data than this run began with. Restore it there, or start a run with another --out"
    RECORD_LOST = "has lost its record of this run. It must be started with the --out that it had then"
    PRIVATE_ONLY = "allows only private runs, with --dp_epsilon, and tests only those"
    BUDGET = "has too little privacy budget left"
    ROUNDS_SPENT = "has spent all the rounds of this private run"
    SPLIT = (
        "never trains on a subject that it has scored without noise, nor the reverse. Give the --split_seed, "
        "fractions and fold of its first private run"
    )
    OLD_RUN = "began this run before sites had fixed blocks of subjects, and cannot continue it. Choose another --out"
    NOT_FINITE = (
        "has a result that is not finite, or too large to add up. Try a lower learning rate, with another --out"
    )
    FAILED = "has failed"


class Refusal(Exception):
    """`detail` is for the site's own terminal."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(f"This site {reason.value}. {detail}".strip())
        self.reason = reason


@contextlib.contextmanager
def refused_as(reason: Reason) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Refusal(reason, str(error)) from None
