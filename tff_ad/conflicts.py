"""Settings that cannot go together. Each is refused with its reason, before any data is read."""

import dataclasses

from tff_ad.algorithms.registry import find_algorithm, installed_algorithms
from tff_ad.errors import UserError
from tff_ad.settings import PrivacySettings, RunSettings, class_names, names_of

OUTSIDE_THE_BUDGET = {
    "class_weights": "the weights come from exact counts of the labels",
    "subject_weights": "each subject counts once anyway, and the weights come from exact counts",
    "early_stopping": "the choice of round depends on the validation subjects, without noise",
    "calibrate": "the temperature depends on the validation subjects, without noise",
}
# All that a coordinator may ask of a site. A setting that is in neither table is refused, so a new one is safe.
SHARED_WITH_SITES = frozenset(
    {
        *("task", "model", "task_options", "classes", "age_bands", "unmasked", "site_figures"),
        *("resplit", "test_fraction", "validation_fraction", "folds", "fold", "split_seed"),
        *("algorithm", "hyperparameters", "seed", "rounds", "local_epochs", "batch_size", "precision"),
        *("client_optimizer", "learning_rate", "momentum", "fair_groups"),
        *("class_weights", "subject_weights", "early_stopping", "calibrate"),
        *(names_of(PrivacySettings) - {"audit"}),
    }
)
_NOT_WITH_SITES = {
    "each site is one client, so none is simulated": ("clients", "partition", "dirichlet_alpha", "alone"),
    "faults are only simulated": ("attack", "attackers", "attack_scale", "client_dropout"),
    "sums over different groups of sites would reveal a single one": ("clients_per_round",),
    "sites run only installed code": ("keras_model", "aggregator"),
    "each site holds out whole subjects": ("split",),
    "train without that site, and test there with evaluate --engine=sites": ("test_site",),
    "it needs each person's own result, which stays at their site": ("audit", "finetune_epochs"),
    "the coordinator trains nothing": ("device", "ray_address"),
}


def refuse_conflicts(settings: RunSettings) -> None:
    _refuse_misfits_with_sites(settings)
    algorithm = find_algorithm(settings.algorithm)
    pooled, takes_one = algorithm.pooled, algorithm.takes_aggregator
    takers = [name for name, installed in installed_algorithms().items() if installed.takes_aggregator]
    conflicts = {
        f"--fold={settings.fold} needs at least that many --folds.": settings.fold > (settings.folds or 1),
        "--folds and --test_site each choose the test set. Give one.": settings.folds and settings.test_site,
        "--alone needs --algorithm=centralized.": settings.alone and not pooled,
        "--ray_address needs --engine=ray.": settings.ray_address and settings.engine != "ray",
        "--engine=tff is for checking, on the CPU only.": settings.engine == "tff" and settings.device == "gpu",
        "--attackers needs an --attack.": settings.attackers and not settings.attack,
        "--attack needs the number of --attackers.": settings.attack and not settings.attackers,
        "Centralized training has no clients to attack or to drop.": pooled
        and (settings.attack or settings.client_dropout),
        f"--aggregator works with {', '.join(takers)} only.": settings.aggregator and not takes_one,
    }
    if settings.dp_epsilon:
        uncovered = {
            **{f"--{name}: {reason}": getattr(settings, name) for name, reason in OUTSIDE_THE_BUDGET.items()},
            f"--algorithm={settings.algorithm}: only a clipped sum is covered, as in fedavg": not takes_one,
            "--aggregator: only a clipped sum is covered": settings.aggregator,
            "--fair_groups: the groups' losses are shared without noise": settings.fair_groups,
            "--split=example or --partition=iid: each subject must be whole at one client": (
                settings.split == "example" or settings.partition == "iid"
            ),
            "--clients_per_round: subjects are sampled instead, by --dp_sampling": settings.clients_per_round,
            "--attack or --client_dropout: they act on sites, but subjects train singly": (
                settings.attack or settings.client_dropout
            ),
        }
        conflicts |= {f"--dp_epsilon cannot cover {reason}.": applies for reason, applies in uncovered.items()}
    for message in filter(conflicts.get, conflicts):
        raise UserError(message)


def _refuse_misfits_with_sites(settings: RunSettings) -> None:
    changed = [f.name for f in dataclasses.fields(settings) if f.metadata and getattr(settings, f.name) != f.default]
    if settings.engine != "sites":
        for name in (name for name in changed if name in ("kit", "classes", "unmasked", "site_figures", "timeout")):
            raise UserError(f"--{name} needs --engine=sites.")
        return
    # These are as a run records them.
    allowed = {name: getattr(settings, name) for name in ("engine", "kit", "workers", "timeout")}
    allowed |= {"data": "", "partition": "site"}
    for name in changed:
        if name not in SHARED_WITH_SITES and getattr(settings, name) != allowed.get(name, ...):
            reasons = (reason for reason, names in _NOT_WITH_SITES.items() if name in names)
            reason = next(reasons, "each site says how its files are read, in its own site command")
            raise UserError(f"--engine=sites cannot take --{name}: {reason}.")
    if ":" in settings.algorithm:
        raise UserError("--engine=sites runs only installed code. Install the algorithm as a package at every site.")
    classes = [name.casefold() for name in class_names(settings)]
    conflicts = {
        "--engine=sites needs the coordinator's --kit.": not settings.kit,
        "--engine=sites needs two or more different --classes, the healthy one first, as in --classes=CN,AD.": (
            len(set(classes)) < max(len(classes), 2)
        ),
        "Centralized training pools the data, which sites do not do.": find_algorithm(settings.algorithm).pooled,
        "--fair_groups=site shows each site's loss, so it needs --site_figures.": (
            settings.fair_groups == "site" and not settings.site_figures
        ),
        "--dp_epsilon cannot cover --unmasked: each site adds only its share of the noise.": (
            settings.dp_epsilon and settings.unmasked
        ),
    }
    for message in filter(conflicts.get, conflicts):
        raise UserError(message)
