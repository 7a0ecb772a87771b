"""SCAN's grammar, and the splits that are defined by a rule (Lake and Baroni 2018; Loula et al. 2018)."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

VERBS = ("walk", "look", "run", "jump")
ACTIONS = (*VERBS, "turn left", "turn right")
MAX_TRAIN_ACTIONS = 22

PRIMITIVES = {"add_jump": "jump", "add_turn_left": "turn left"}
# For each split: the pattern of its test commands, and the phrase of the commands that the published files omit.
TEMPLATES = {
    "around_right": ("around right", "turn around right"),
    "jump_around_right": ("jump around right", "turn around right"),
    "opposite_right": ("opposite right", "turn opposite right"),
    "right": (f"({'|'.join(VERBS)}) right", "turn right"),
}


class Command(NamedTuple):
    text: str
    actions: tuple[str, ...]


def generate_verb_phrases() -> Iterator[Command]:
    for verb in VERBS:
        yield Command(verb, (verb,))
    for verb, direction in product((*VERBS, "turn"), ("left", "right")):
        turn = (f"turn {direction}",)
        action = () if verb == "turn" else (verb,)
        yield Command(f"{verb} {direction}", turn + action)
        yield Command(f"{verb} opposite {direction}", turn * 2 + action)
        yield Command(f"{verb} around {direction}", (turn + action) * 4)


def generate_commands() -> list[Command]:
    """Generate the 20,910 commands of the language."""
    clauses = [
        Command(phrase.text + adverb, phrase.actions * repeat_count)
        for phrase in generate_verb_phrases()
        for adverb, repeat_count in (("", 1), (" twice", 2), (" thrice", 3))
    ]
    commands = list(clauses)
    for first_clause, second_clause in product(clauses, repeat=2):
        commands.append(
            Command(f"{first_clause.text} and {second_clause.text}", first_clause.actions + second_clause.actions)
        )
        commands.append(
            Command(f"{first_clause.text} after {second_clause.text}", second_clause.actions + first_clause.actions)
        )
    return commands


def assign_split(command: Command, split: str) -> str | None:
    """Return "train" or "test" for a command under the rule-defined `split`, or None if the split omits it."""
    if split == "length":
        return "train" if len(command.actions) <= MAX_TRAIN_ACTIONS else "test"
    if split in PRIMITIVES:
        primitive = PRIMITIVES[split]
        return "test" if primitive in command.text and primitive != command.text else "train"
    test_pattern, excluded_phrase = TEMPLATES[split]
    if excluded_phrase in command.text:
        return None
    return "test" if re.search(test_pattern, command.text) else "train"


def split_by_rule(commands: list[Command], split: str) -> list[tuple[str | None, Command]]:
    """Return (split, command) tuples. As published, the primitive command is repeated to make up 10% of train."""
    assignments = [(assign_split(command, split), command) for command in commands]
    primitive_assignments = [
        (assigned_split, command) for assigned_split, command in assignments if command.text == PRIMITIVES.get(split)
    ]
    other_train_count = sum(assigned_split == "train" for assigned_split, _ in assignments) - len(primitive_assignments)
    repeat_count = other_train_count // 9 - len(primitive_assignments)  # 10% of train is a ratio of 1:9
    return assignments + primitive_assignments[:1] * repeat_count
