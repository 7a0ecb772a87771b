"""Logs the rules that each condition selects, and statistics of rule usage."""

import math
from collections import Counter
from typing import cast

from lightning import Callback, LightningModule, Trainer
lazy from matplotlib.figure import Figure

from callbacks.artifacts import log_figure, log_table
from xprops.props.generator import Props
from xprops.protocols import ModuleProtocol

MAX_MEASURED_CONDITIONS = 512
MAX_LABEL_LENGTH = 50


class RuleUsage(Callback):
    def __init__(self, max_conditions: int = 24) -> None:
        """After each validation of PROPS, writes rules.jsonl and rules.png. Other methods have no rules.

        Args:
            max_conditions: The maximum number of conditions in the table and the heatmap, most frequent first.
        """
        self.max_conditions = max_conditions

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(ModuleProtocol, pl_module)
        method = module.prompted_model.method
        if not isinstance(method, Props):
            return
        examples = module.datamodule.splits[module.split]
        condition_counts = Counter(text for example in examples for text in example.conditions.values() if text)
        if not condition_counts:
            return
        rules_by_condition = module.prompted_model.rules(
            [text for text, _ in condition_counts.most_common(MAX_MEASURED_CONDITIONS)]
        )
        for statistic_name, value in compute_rule_statistics(rules_by_condition, method.rules).items():
            pl_module.log(
                f"{module.metric_prefix}/rules/{statistic_name}", value, batch_size=1, sync_dist=True, reduce_fx="max"
            )
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            displayed_rules = dict(list(rules_by_condition.items())[: self.max_conditions])
            log_table(
                trainer, "rules", [{"condition": text, "rules": rules} for text, rules in displayed_rules.items()]
            )
            log_figure(trainer, "rules", plot_rule_heatmap(displayed_rules, method.rules))

    on_test_epoch_end = on_validation_epoch_end


def compute_rule_statistics(rules_by_condition: dict[str, list[int]], rule_count: int) -> dict[str, float]:
    """Count the rules and rule combinations in use. Evenness is the normalized entropy of rule use, from 0 to 100."""
    use_counts = Counter(rule for rules in rules_by_condition.values() for rule in rules)
    probabilities = [count / use_counts.total() for count in use_counts.values()]
    entropy = -sum(probability * math.log(probability) for probability in probabilities)
    return {
        "used": float(len(use_counts)),
        "combinations": float(len({tuple(rules) for rules in rules_by_condition.values()})),
        "evenness": 100 * entropy / math.log(rule_count) if rule_count > 1 else 100.0,
    }


def plot_rule_heatmap(rules_by_condition: dict[str, list[int]], rule_count: int) -> Figure:
    """Plot a row for each condition, and a last row with the fraction of conditions that use each rule."""
    usage_matrix = [[float(rule in rules) for rule in range(rule_count)] for rules in rules_by_condition.values()]
    usage_matrix.append([sum(column) / len(usage_matrix) for column in zip(*usage_matrix, strict=True)])
    figure = Figure(figsize=(1 + 0.35 * rule_count, 1 + 0.28 * len(usage_matrix)))
    axes = figure.subplots()
    axes.pcolormesh(usage_matrix, cmap="Blues", vmin=0, vmax=1, edgecolors="white")
    axes.set_xticks([rule + 0.5 for rule in range(rule_count)], map(str, range(rule_count)))
    condition_labels = [
        text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…" for text in rules_by_condition
    ]
    axes.set_yticks([row + 0.5 for row in range(len(usage_matrix))], [*condition_labels, "(all)"], parse_math=False)
    axes.set_xlabel("rule")
    axes.invert_yaxis()
    return figure
