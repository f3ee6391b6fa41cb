"""The extremes of what actors have seen, from which a run that cannot learn is told."""

from dataclasses import dataclass


@dataclass
class Seen:
    lowest_reward: float | None = None
    highest_reward: float | None = None
    longest_episode: int = 0
    terminated: bool = False  # some episode did
    truncated: bool = False
    observations_vary: bool = False

    def reward(self, reward: float) -> None:
        if self.lowest_reward is None or reward < self.lowest_reward:
            self.lowest_reward = reward
        if self.highest_reward is None or reward > self.highest_reward:
            self.highest_reward = reward

    def episode(self, steps: int, terminal: bool) -> None:
        self.longest_episode = max(self.longest_episode, steps)
        self.terminated |= terminal
        self.truncated |= not terminal

    def include(self, other: Seen) -> None:
        for reward in (other.lowest_reward, other.highest_reward):
            if reward is not None:
                self.reward(reward)
        self.longest_episode = max(self.longest_episode, other.longest_episode)
        self.terminated |= other.terminated
        self.truncated |= other.truncated
        self.observations_vary |= other.observations_vary
