"""Small environments and rewards."""

import random

import seewell
import tiny

COLOURS = ["red", "green", "blue"]


def length(completion_ids, **_):
    """Differs between nearly any two completions."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]


class Slideshow:
    """Shows a new picture each turn, whatever the action."""

    turns = 3

    def reset(self, seed, **row):
        self.seed, self.turn = row.get("first", seed % 1000 * 1000), 0
        return [seewell.Image(tiny.picture(self.seed)), "what"]

    def step(self, action):
        self.turn += 1
        picture = seewell.Image(tiny.picture(self.seed + self.turn))
        return seewell.Step([picture], sum(map(ord, action)) % 17 / 17, self.turn == self.turns)


class NameTheColour:
    """Two turns, each rewarded for naming what only the picture tells."""

    is_shuffled = False

    def reset(self, seed):
        self.rng, self.turn = random.Random(seed), 0
        return self.show()

    def show(self):
        self.colour, other = self.rng.randrange(3), self.rng.randrange(3)
        return [tiny.picture(other if self.is_shuffled else self.colour), "what"]

    def step(self, action):
        reward, self.turn = (action == COLOURS[self.colour]) / 2, self.turn + 1
        return seewell.Step(self.show(), reward, self.turn == 2)
